# @package _global_
# What recipe=tfa becomes on fold 2, for which TFA published another rate and other schedules.
defaults:
  - tfa
  - _self_

finetune:
  learning_rate: 0.005
  schedules:
    1: {drops: [3500]}
    2: {drops: [7000]}
    3: {drops: [10500], warmup: 0}
    5: {drops: [17500], warmup: 0}
    10: {drops: [35000], warmup: 0}
