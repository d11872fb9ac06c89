# @package _global_
# For the DINOv2 detector. Its whole head learns from the novel shots, beside base images.
recipe: replay
batch_size: 4

base:
  classifier: cosine
  frozen_through: trunk
  optimizer: adamw
  learning_rate: 0.006
  pretrained_factor: 0.3
  decay: cosine
  weight_decay: 0.05
  clip_norm: 5
  crop: 0.15
  schedule: {steps: 6000, warmup: 100}

finetune:
  classifier: cosine
  classes: novel
  records: picture
  other_objects: background
  replay: 1
  resemblance: 0.3
  mine_below: 5
  optimizer: adamw
  learning_rate: 0.002
  pretrained_factor: 1.5
  decay: cosine
  weight_decay: 0
  clip_norm: 5
  schedules:
    10: {steps: 100, warmup: 5}
