# @package _global_
# DeFRCN in its FSOD protocol: a new head learns the novel classes alone, on the same base stage.
defaults:
  - defrcn
  - _self_

recipe: defrcn_fsod

finetune:
  classes: novel
  head: new
  schedules:
    1: {steps: 800, drops: [640]}
    2: {steps: 1200, drops: [960]}
    3: {steps: 1600, drops: [1280]}
    5: {steps: 2000, drops: [1600]}
