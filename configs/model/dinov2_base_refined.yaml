name: dinov2_base_refined
detector: dinov2
pretrained: facebook/dinov2-base
layers: 12
channels: 768
read_layers: [4, 8, 12]
grid: 30
keep_aspect_ratio: true
head_channels: 64
head_dilations: [1, 2, 4, 8, 1]
extents: false
refinement: true
pixels: true
nms_threshold: 0.5
