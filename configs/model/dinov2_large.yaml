name: dinov2_large
detector: dinov2
pretrained: facebook/dinov2-large
layers: 24
channels: 1024
read_layers: [8, 16, 24]
nms_threshold: 0.4
