name: r50_c4
depth: 50
pretrained: msra/R-50
