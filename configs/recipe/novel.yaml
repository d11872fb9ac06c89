# @package _global_
# The default. Fine-tuning sees novel boxes alone, and trains only the predictor's novel rows.
recipe: novel
batch_size: 16

base:
  classifier: cosine
  frozen_through: res3
  learning_rate: 0.02
  weight_decay: 1e-4
  schedule: {steps: 15000, warmup: 100, drops: [10000, 13300]}

finetune:
  classifier: cosine
  classes: novel
  records: picture
  other_objects: unknown
  learning_rate: 0.002
  decay: cosine
  weight_decay: 5e-4
  crop: 0.1
  schedules:
    1: {steps: 1000}
    2: {steps: 1500}
    3: {steps: 2000}
    5: {steps: 2500}
    10: {steps: 4000}
