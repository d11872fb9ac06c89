name: dinov2_small_refined
detector: dinov2
pretrained: facebook/dinov2-small
layers: 12
channels: 384
read_layers: [4, 8, 12]
head_channels: 64
head_dilations: [1, 2, 4, 8, 1]
extents: false
refinement: true
pixels: true
nms_threshold: 0.5
