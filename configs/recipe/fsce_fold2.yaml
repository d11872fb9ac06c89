# @package _global_
# What recipe=fsce becomes on fold 2.
defaults:
  - fsce
  - _self_

finetune:
  schedules:
    1: {steps: 3000, drops: [2000]}
    2: {steps: 4000, drops: [3000]}
    3: {steps: 9000, drops: [5000, 7000]}
    5: {warmup: 100}
    10: {steps: 12000, drops: [7000, 9000]}
  losses:
    contrastive:
      by_shots:
        1: {weight: 0}
        2: {weight: 0.1, halvings: [2000], steps: 4000}
        3: {weight: 0.3, iou_threshold: 0.5, halvings: [4000, 7000], steps: 9000}
        5: {iou_threshold: 0.5}
        10: {iou_threshold: 0.5, halvings: [4000, 8000], steps: 12000}
