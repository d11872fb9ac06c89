# A small head on a frozen DINOv2-small, which two CPU cores can train.
defaults:
  - model: dinov2_small
  - recipe: replay
  - _self_

fold: 1
shots: 5
