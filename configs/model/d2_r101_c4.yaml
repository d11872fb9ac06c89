# r101_c4, built by detectron2. Either takes the other's weights.
name: d2_r101_c4
engine: detectron2
depth: 101
pretrained: msra/R-101
