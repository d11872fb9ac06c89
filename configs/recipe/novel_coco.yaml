# @package _global_
# What recipe=novel becomes on COCO. It has four times VOC's novel classes, and four times the steps.
defaults:
  - novel
  - _self_

model:
  train_sizes: [640, 672, 704, 736, 768, 800]

base:
  schedule: {steps: 110000, warmup: 1000, drops: [85000, 100000]}

finetune:
  schedules:
    1: {steps: 4000}
    2: {steps: 6000}
    3: {steps: 8000}
    5: {steps: 10000}
    10: {steps: 16000}
    30: {steps: 24000}
