# @package _global_
# What recipe=defrcn_fsod becomes on COCO.
defaults:
  - defrcn_coco
  - _self_

recipe: defrcn_fsod

finetune:
  classes: novel
  head: new
  schedules:
    1: {steps: 1000, drops: [800]}
    2: {steps: 1500, drops: [1200]}
    3: {steps: 2000, drops: [1600]}
    5: {steps: 2500, drops: [2000]}
    10: {steps: 2500, drops: [2000]}
    30: {steps: 4000, drops: [3200]}
