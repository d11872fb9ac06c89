# @package _global_
# What recipe=fsce becomes on COCO, whose published configs have no contrastive loss.
# Below 10 shots, FSCE published no schedule, so that of 10 applies.
defaults:
  - fsce
  - _self_

model:
  train_sizes: [640, 672, 704, 736, 768, 800]

base:
  schedule: {steps: 110000, warmup: 1000, drops: [85000, 100000]}

finetune:
  drop_factor: 0.3
  losses:
    contrastive: null
  schedules:
    1: {steps: 30000, drops: [20000], warmup: 200}
    2: {steps: 30000, drops: [20000], warmup: 200}
    3: {steps: 30000, drops: [20000], warmup: 200}
    5: {steps: 30000, drops: [20000], warmup: 200}
    10: {steps: 30000, drops: [20000], warmup: 200}
    30: {steps: 40000, drops: [30000], warmup: 200}
