name: r18_c4
depth: 18
pretrained: timm/resnet18.a1_in1k
