# A real run that two CPU cores finish in about 90 minutes, or without bf16 in a few hours.
defaults:
  - model: r34_c4
  - recipe: novel
  - _self_

fold: 1
shots: 10
batch_size: 4

model:
  anchor_sizes: [32, 64, 128, 256]
  train_sizes: [288, 320, 352, 384]
  test_size: 352
  max_size: 544
  train_candidates: 2000
  train_proposals: 300
  test_candidates: 1500
  test_proposals: 100
  sampled_regions: 64

# In so few steps, SGD leaves the new layers half-trained.
base:
  steps: 4500
  optimizer: adamw
  learning_rate: 0.0032
  pretrained_factor: 0.08
  decay: cosine
