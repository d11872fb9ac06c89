# @package _global_
# What recipe=tfa becomes on COCO, where a stage on the novel shots alone comes first.
defaults:
  - tfa
  - _self_

model:
  train_sizes: [640, 672, 704, 736, 768, 800]

base:
  schedule: {steps: 110000, warmup: 1000, drops: [85000, 100000]}

finetune:
  novel_schedules:
    1: {steps: 500}
    2: {steps: 1500}
    3: {steps: 1500}
    5: {steps: 1500}
    10: {steps: 2000}
    30: {steps: 6000}
  schedules:
    1: {steps: 16000, drops: [14400], warmup: 10}
    2: {steps: 32000, drops: [28800], warmup: 10}
    3: {steps: 48000, drops: [43200], warmup: 10}
    5: {steps: 80000, drops: [72000], warmup: 10}
    10: {steps: 160000, drops: [144000], warmup: 10}
    30: {steps: 240000, drops: [216000], warmup: 10}
