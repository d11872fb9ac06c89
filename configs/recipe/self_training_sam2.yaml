# @package _global_
# recipe=self_training on all training images, with each pseudo-label corrected by SAM 2's mask.
defaults:
  - self_training
  - _self_

recipe: self_training_sam2

finetune:
  mining_images: training
  segmenter: facebook/sam2.1-hiera-tiny
