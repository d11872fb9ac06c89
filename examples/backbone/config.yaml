# Faster R-CNN at the size of configs/cpu.yaml, on another backbone.
defaults:
  - cpu
  - _self_

model:
  backbone: plugin.py:PlainNet
  backbone_settings: {width: 16}
  roi_channels: 256

base:
  frozen_through: none
  pretrained_factor: 1
