"""A backbone plugin: a plain convolutional network, which trains from random weights."""

from dataclasses import dataclass

from torch import Tensor, nn

from fsdet.plugins import Backbone, ImageList


@dataclass
class PlainNetConfig:
    width: int = 16  # the channels of the first stage; each later one doubles them
    layers_per_stage: int = 2


class PlainNet(Backbone):
    config_type = PlainNetConfig

    def __init__(self, config: PlainNetConfig) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        in_channels = 3
        for stage in range(4):
            out_channels = config.width * 2**stage
            for index in range(config.layers_per_stage):
                stride = 2 if index == 0 else 1
                layers.append(nn.Conv2d(in_channels, out_channels, 3, stride, padding=1))
                # Batch normalization would stay frozen, so it needs pretrained statistics.
                layers += [nn.GroupNorm(4, out_channels), nn.ReLU()]
                in_channels = out_channels
        self.layers = nn.Sequential(*layers)
        # Faster R-CNN takes the feature map with a stride of 16.
        self.out_channels, self.strides = {"stage4": in_channels}, {"stage4": 16}

    def forward(self, images: ImageList) -> dict[str, Tensor]:
        """Return "stage4": [B, C, ⌈H / 16⌉, ⌈W / 16⌉]."""
        return {"stage4": self.layers(self.normalize_pixels(images))}
