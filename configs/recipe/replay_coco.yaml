# @package _global_
# What recipe=replay becomes on COCO, with four times VOC's classes.
defaults:
  - replay
  - _self_

base:
  schedule: {steps: 60000}

finetune:
  schedules:
    10: {steps: 400}
    30: {steps: 800, warmup: 5}
