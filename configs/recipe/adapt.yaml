# @package _global_
# For the DINOv2 detector. A head of the novel classes alone learns from partly labelled images.
defaults:
  - replay
  - _self_

recipe: adapt

finetune:
  head: new
  other_objects: unknown
  replay: 0
  mine_below: 0
  learning_rate: 0.012
  crop: 0.1
  schedules:
    1: {steps: 100, warmup: 5}
    5: {steps: 150, warmup: 5}
    10: {steps: 200}
