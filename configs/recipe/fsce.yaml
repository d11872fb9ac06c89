# @package _global_
# FSCE (Sun et al., 2021), on TFA's base stage. All but the backbone's stages is fine-tuned, with a
# contrastive loss from 3 shots on. These are split 1's values.
defaults:
  - tfa
  - _self_

recipe: fsce

finetune:
  unfreeze: [proposals, regions, "backbone.fpn_*"]
  rois_per_image: 256
  crop: 0.05
  drop_factor: 0.5
  schedules:
    1: {steps: 6000, drops: [3500], warmup: 20}
    2: {steps: 7000, drops: [5000], warmup: 20}
    3: {steps: 8000, drops: [4000, 6000], warmup: 200}
    5: {steps: 9000, drops: [5000, 7000], warmup: 200}
    10: {steps: 15000, drops: [8000, 13000], warmup: 200}
  losses:
    contrastive:
      type: fsce
      by_shots:
        2: {weight: 0}
        3: {weight: 0.2, iou_threshold: 0.6, halvings: [3000, 6000], steps: 8000}
        5: {weight: 0.5, iou_threshold: 0.7, halvings: [4000, 7000], steps: 9000}
        10: {weight: 0.5, iou_threshold: 0.8, halvings: [6000, 10000], steps: 15000}
