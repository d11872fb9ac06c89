# @package _global_
# What recipe=self_training_sam2 becomes on COCO, with four times VOC's classes.
defaults:
  - self_training_sam2
  - _self_

base:
  schedule: {steps: 60000}

finetune:
  mining_steps: 160
  schedules:
    10: {steps: 800}
