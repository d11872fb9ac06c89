# @package _global_
# What recipe=dcfs becomes on COCO.
defaults:
  - defrcn_coco
  - _self_

recipe: dcfs

finetune:
  losses:
    decoupled: {type: dcfs}
