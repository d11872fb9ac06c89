# dinov2.yaml with SAM 2, whose weights have seen masks without classes. It needs fsdet[sam2].
defaults:
  - model: dinov2_base_refined
  - recipe: self_training_sam2
  - _self_

fold: 1
shots: 5
cache_gigabytes: 120  # VOC2007 and VOC2012 take 85
