name: dinov2_small
detector: dinov2
pretrained: facebook/dinov2-small
layers: 12
channels: 384
read_layers: [4, 8, 12]
nms_threshold: 0.4
