"""torchvision's ResNet, whole and with trainable batch normalization, as the video methods need.

The detectors' ResNet, in `resnet.py`, ends at res4 and has frozen batch normalization.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from fsdet.modeling.backbones.base import Backbone
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.modeling.pretrained import locate_weights
from fsdet.modeling.serialization import load_strictly
from fsdet.structures.image_list import ImageList

DEFAULT_WIDTH = 64
RES5_STRIDE = 32


class TorchvisionResNet(Backbone, ResNet):  # type: ignore[misc]
    """A ResNet of `depth` layers without its classifier, with `width` planes in the first stage."""

    inplanes: int  # after construction, the output channels of the last stage

    def __init__(self, depth: int, width: int = DEFAULT_WIDTH) -> None:
        self.width = width
        super().__init__(BasicBlock if depth < 50 else Bottleneck, BLOCKS_PER_STAGE[depth])
        del self.avgpool, self.fc
        self.out_channels, self.strides = {"res5": self.inplanes}, {"res5": RES5_STRIDE}
        self.to(memory_format=torch.channels_last)

    def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> Any:
        return super()._make_layer(block, planes * self.width // DEFAULT_WIDTH, *args, **kwargs)

    def forward(self, images: ImageList) -> dict[str, Tensor]:
        """Return "res5": [B, C, ⌈H / 32⌉, ⌈W / 32⌉]."""
        return {"res5": nn.Sequential(*self.list_stages())(self.normalize_pixels(images))}

    def list_stages(self) -> list[nn.Module]:
        """Return the stem, and res2 to res5."""
        *stem, res2, res3, res4, res5 = self.children()
        return [nn.Sequential(*stem), res2, res3, res4, res5]

    def load_pretrained(self, name: str | None) -> None:
        """Load the torchvision or timm weights `name`, if it is not None."""
        if name is None:
            return
        state = self.state_dict()
        counters = {key: value for key, value in state.items() if key.endswith("batches_tracked")}
        tensors = read_tensors(locate_weights(name))
        weights = {key: value for key, value in tensors.items() if not key.startswith("fc.")}
        error_message = f"{name} is not a torchvision or timm ResNet with this depth and width"
        load_strictly(self, counters | weights, error_message)
