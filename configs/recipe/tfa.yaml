# @package _global_
# TFA with a cosine classifier (Wang et al., 2020): K boxes of every class train the predictor.
recipe: tfa
batch_size: 16

base:
  classifier: linear
  frozen_through: res2
  learning_rate: 0.02
  weight_decay: 1e-4
  schedule: {steps: 18000, warmup: 100, drops: [12000, 16000]}

finetune:
  classifier: cosine
  classes: all
  records: box
  other_objects: background
  learning_rate: 0.001
  weight_decay: 1e-4
  schedules:
    1: {steps: 4000, drops: [3000]}
    2: {steps: 8000, drops: [7000]}
    3: {steps: 12000, drops: [11000], warmup: 10}
    5: {steps: 20000, drops: [18000], warmup: 10}
    10: {steps: 40000, drops: [36000], warmup: 10}
