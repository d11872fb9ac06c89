name: r101_c4
depth: 101
pretrained: msra/R-101
