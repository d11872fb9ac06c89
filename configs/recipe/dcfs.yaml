# @package _global_
# DCFS (Gao et al., 2022): DeFRCN's G-FSOD with another classification loss in fine-tuning.
defaults:
  - defrcn
  - _self_

recipe: dcfs

finetune:
  losses:
    decoupled: {type: dcfs}
