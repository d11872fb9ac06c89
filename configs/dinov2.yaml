# A two-stage head on a frozen DINOv2. No weights that it starts from have seen a box or a mask.
defaults:
  - model: dinov2_base_refined
  - recipe: self_training
  - _self_

fold: 1
shots: 5
cache_gigabytes: 120  # VOC2007 and VOC2012 take 85
