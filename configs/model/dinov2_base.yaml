name: dinov2_base
detector: dinov2
pretrained: facebook/dinov2-base
layers: 12
channels: 768
read_layers: [4, 8, 12]
nms_threshold: 0.4
