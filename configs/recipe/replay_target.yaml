# @package _global_
# A target-only set has no base image to replay.
defaults:
  - adapt
  - _self_
