# `fsdet demo`: a tiny network learns generated scenes from nothing, so it needs no download.
defaults:
  - recipe: novel
  - _self_

novel_classes: [red_disc, green_triangle, blue_star, yellow_square, blue_ring]
shots: 10
batch_size: 8
pictures_per_pass: 8

model:
  name: tiny_c4
  depth: 10
  width: 16
  pretrained: null
  anchor_sizes: [32, 48, 64]
  anchor_ratios: [1]
  pooled_size: 6
  train_sizes: [128]
  test_size: 128
  train_candidates: 120
  train_proposals: 48
  test_candidates: 120
  test_proposals: 32
  sampled_anchors: 32
  sampled_regions: 24

base:
  steps: 1500
  frozen_through: none
  clip_norm: 5

finetune:
  steps: 1500
