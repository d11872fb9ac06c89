# DeFRCN at the size of configs/cpu.yaml, with one more loss in fine-tuning.
defaults:
  - cpu
  - override recipe: defrcn
  - _self_

finetune:
  losses:
    center:
      type: plugin.py:CenterLoss
      weight: 0.5
