# @package _global_
# For the DINOv2 detector. recipe=replay, with rounds of pseudo-labels in the base images at any K.
defaults:
  - replay
  - _self_

recipe: self_training

base:
  crop: 0
  shrink: 0.6

finetune:
  shrink: 0.6
  mine_below: 1000
  mining_rounds: 2
  mined_boxes: 40
  verification: true
  shot_fraction: 0.25
  schedules:
    10: {steps: 200}
