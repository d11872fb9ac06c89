# @package _global_
# What recipe=fsce becomes on fold 3.
defaults:
  - fsce
  - _self_

finetune:
  schedules:
    1: {steps: 8000, drops: [6000]}
    2: {steps: 8000, drops: [6000]}
    3: {steps: 10000, drops: [6000, 8000]}
    5: {steps: 12000, drops: [8000, 10000]}
  losses:
    contrastive:
      by_shots:
        3: {weight: 0.3, halvings: [4000, 7000], steps: 10000}
        5: {iou_threshold: 0.6, steps: 12000}
        10: {iou_threshold: 0.6}
