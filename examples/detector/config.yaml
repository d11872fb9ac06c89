# A one-stage detector on timm's ResNet-18, whose head is fine-tuned on K shots of every class.
defaults:
  - recipe: tfa
  - _self_

shots: 10
batch_size: 4

model:
  detector: plugin.py:DenseDetector
  pretrained: timm/resnet18.a1_in1k
  channels: 128

base:
  steps: 4500
  optimizer: adamw
  learning_rate: 0.0008
  decay: cosine

finetune:
  steps: 1000
  optimizer: adamw
  learning_rate: 0.02
