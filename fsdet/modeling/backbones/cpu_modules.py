"""The subclasses that run the built-in backbones on the kernels of `ops.cpu`."""

import math

import torch
from torch import Tensor

from fsdet.modeling.backbones.resnet import RES4_STRIDE, ResNet, run_blocks
from fsdet.modeling.backbones.vit import Block
from fsdet.ops.conv_bn import cache_fused_weights
from fsdet.ops.cpu.attention import compute_attention
from fsdet.ops.cpu.linear import apply_linear
from fsdet.ops.cpu.padding import pad_and_concatenate
from fsdet.ops.cpu.strip_inference import run_in_strips
from fsdet.structures.image_list import ImageList


class CpuBlock(Block):
    linear = staticmethod(apply_linear)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return compute_attention(queries, keys, values)


class CpuResNet(ResNet):
    def forward(self, images: ImageList, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        unpadded = images.unpad_images()
        with cache_fused_weights(self, dtype):
            if self.training and len(images) > 1 and len(set(images.host_sizes)) == 1:
                features = self.run_stem(torch.stack(unpadded), None, dtype)
                return {"res4": run_blocks(self.blocks, features)}
            feature_maps = [self._run_image(image, dtype) for image in unpadded]
        width, height = (max(lengths) for lengths in zip(*images.host_sizes, strict=True))
        shape = math.ceil(height / RES4_STRIDE), math.ceil(width / RES4_STRIDE)
        return {"res4": pad_and_concatenate(feature_maps, *shape)}

    def _run_image(self, image: Tensor, dtype: torch.dtype) -> Tensor:
        """The maps before a stride of 8 are the largest, so they are computed in strips."""
        early_count = len(self.res2.blocks) + 1
        early_blocks, late_blocks = self.blocks[:early_count], self.blocks[early_count:]
        convs = [conv for block in early_blocks for conv in block.get_convs()]
        # The stem sees 9 pixels far at most, and each 3×3 kernel at a stride of 4 adds 4.
        receptive_radius = 9 + 4 * sum(conv.kernel_size > 1 for conv in convs)

        def run_early_layers(strip: Tensor) -> Tensor:
            return run_blocks(early_blocks, self.run_stem(strip[None], None, dtype))

        features = run_in_strips(run_early_layers, image, 8, receptive_radius, dtype)
        return run_blocks(late_blocks, features)
