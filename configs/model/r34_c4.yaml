name: r34_c4
depth: 34
pretrained: timm/resnet34.tv_in1k
