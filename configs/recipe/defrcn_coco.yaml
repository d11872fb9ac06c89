# @package _global_
# What recipe=defrcn becomes on COCO.
defaults:
  - defrcn
  - _self_

model:
  train_sizes: [640, 672, 704, 736, 768, 800]

base:
  schedule: {steps: 110000, warmup: 1000, drops: [85000, 100000]}

finetune:
  records: picture
  region_gradient: 0.01
  schedules:
    1: {steps: 3200, drops: [2560]}
    2: {steps: 4000, drops: [3200]}
    3: {steps: 4800, drops: [3840]}
    5: {steps: 6000, drops: [4800]}
    10: {steps: 6000, drops: [4800]}
    30: {steps: 12000, drops: [9600]}
