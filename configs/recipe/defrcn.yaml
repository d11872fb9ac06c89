# @package _global_
# DeFRCN (Qiao et al., 2021) in its generalised protocol, G-FSOD: K boxes of every class.
recipe: defrcn
batch_size: 16

model:
  affine: true

base:
  classifier: linear
  frozen_through: res3
  proposal_gradient: 0
  region_gradient: 0.75
  learning_rate: 0.02
  weight_decay: 5e-5
  schedule: {steps: 15000, warmup: 100, drops: [10000, 13300]}

finetune:
  classifier: linear
  classes: all
  records: box
  other_objects: background
  frozen_through: res3
  proposal_gradient: 0
  region_gradient: 0.001
  dropout: 0.8
  calibration: auto
  learning_rate: 0.01
  weight_decay: 5e-5
  schedules:
    1: {steps: 1000, drops: [800]}
    2: {steps: 1500, drops: [1200]}
    3: {steps: 2000, drops: [1600]}
    5: {steps: 2500, drops: [2000]}
    10: {steps: 4000, drops: [3200]}
