"""ResNet (He et al., 2016) with frozen batch normalization. Layers have detectron2's names.

A `mask` [B, 1, H, W] is 0 on the padding of a batch. Zeroing the padding before each kernel that is
wider than 1×1 gives every image the features that it would have alone.
"""

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as symbolic_shape_config
from torch.nn import functional

from fsdet.modeling.backbones.base import Backbone
from fsdet.modeling.backbones.specs import BLOCKS_PER_STAGE, CONVENTIONS, ResNetConfig
from fsdet.ops.conv_bn import ConvBN, cache_fused_weights
from fsdet.structures.image_list import ImageList

RES4_STRIDE = 16


def _subsample(mask: Tensor | None, stride: int) -> Tensor | None:
    return mask if mask is None or stride == 1 else mask[:, :, ::stride, ::stride]


def _apply_masked_relu(features: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        # ReLU passes no gradient where its output is 0, so autograd need not record the product.
        (features if torch.compiler.is_compiling() else features.detach()).mul_(mask)
    return features.relu_()


def _build_shortcut(in_channels: int, out_channels: int, stride: int) -> ConvBN | None:
    is_identity = in_channels == out_channels and stride == 1
    return None if is_identity else ConvBN(in_channels, out_channels, 1, stride)


class BasicBlock(nn.Module):
    """The block of ResNet-18 and -34. Its input must be zero on the padding, as its output is."""

    input_step = 1

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.conv1 = ConvBN(in_channels, out_channels, 3, stride)
        self.conv2 = ConvBN(out_channels, out_channels, 3)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride)

    def get_convs(self) -> list[ConvBN]:
        """Return the layers of the residual branch, in order."""
        return [self.conv1, self.conv2]

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map [N, I, H, W] to [N, O, ⌈H / stride⌉, ⌈W / stride⌉]."""
        mask = _subsample(mask, self.stride)
        shortcut = features if self.shortcut is None else self.shortcut(features)
        hidden = _apply_masked_relu(self.conv1(features), mask)
        return _apply_masked_relu(self.conv2(hidden).add_(shortcut), mask)


class BottleneckBlock(nn.Module):
    """The block of ResNet-50 and deeper.

    With `stride_in_1x1`, it reads only each `input_step`th row and column of its input.
    """

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, stride_in_1x1: bool
    ) -> None:
        super().__init__()
        self.stride, self.input_step = stride, stride if stride_in_1x1 else 1
        hidden_channels = out_channels // 4
        self.conv1 = ConvBN(in_channels, hidden_channels, 1, self.input_step)
        self.conv2 = ConvBN(hidden_channels, hidden_channels, 3, stride // self.input_step)
        self.conv3 = ConvBN(hidden_channels, out_channels, 1)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride)

    def get_convs(self) -> list[ConvBN]:
        """Return the layers of the residual branch, in order."""
        return [self.conv1, self.conv2, self.conv3]

    def forward(
        self, features: Tensor, mask: Tensor | None = None, *, is_subsampled: bool = False
    ) -> Tensor:
        """Map [N, I, H, W] to [N, O, ⌈H / stride⌉, ⌈W / stride⌉].

        With `is_subsampled`, `features` hold only the rows and columns that the block reads.
        """
        stride = 1 if is_subsampled else None
        shortcut = features if self.shortcut is None else self.shortcut(features, stride)
        hidden = _apply_masked_relu(self.conv1(features, stride), _subsample(mask, self.input_step))
        hidden = self.conv2(hidden).relu_()
        output: Tensor = self.conv3(hidden).add_(shortcut).relu_()
        return output


Block = BasicBlock | BottleneckBlock


class ResNetStage(nn.Module):
    """One of res2 to res5, as `stage` says."""

    def __init__(self, config: ResNetConfig, stage: int) -> None:
        super().__init__()
        in_channels = config.get_out_channels(stage - 1)
        out_channels = config.get_out_channels(stage)
        stride_in_1x1 = CONVENTIONS[config.convention].stride_in_1x1
        self.blocks: list[Block] = []
        for index in range(BLOCKS_PER_STAGE[config.depth][stage - 2]):
            stride = 2 if index == 0 and stage > 2 else 1
            block = (
                BottleneckBlock(in_channels, out_channels, stride, stride_in_1x1)
                if config.depth >= 50
                else BasicBlock(in_channels, out_channels, stride)
            )
            self.add_module(str(index), block)
            self.blocks.append(block)
            in_channels = out_channels

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map [N, I, H, W] to [N, O, H', W'], at half the resolution from res3 on."""
        return run_blocks(self.blocks, features, mask)


def run_blocks(blocks: list[Block], features: Tensor, mask: Tensor | None = None) -> Tensor:
    """Apply `blocks` in order to `features` [N, C, H, W] with their `mask` [N, 1, H, W]."""
    for block in blocks:
        features = block(features, mask)
        mask = _subsample(mask, block.stride)
    return features


def compile_blocks(model: nn.Module) -> None:
    """Apply `torch.compile` to each residual block in `model`, to fuse its elementwise operators.

    Equal blocks share one graph, and a graph serves all image sizes, so there are about eight.
    """
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, 32)
    # Otherwise a graph assumes that sizes which happen to be equal at first stay equal.
    symbolic_shape_config.use_duck_shape = False
    for module in model.modules():
        if isinstance(module, Block):
            module.compile(dynamic=True)


class ResNet(Backbone):
    """The stem and res2 to res4."""

    cpu_class = "fsdet.modeling.backbones.cpu_modules:CpuResNet"
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        convention = CONVENTIONS[config.convention]
        self.is_bgr = convention.bgr
        self.register_buffer("pixel_mean", torch.tensor(convention.mean), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(convention.std), persistent=False)
        self.stem = nn.ModuleDict({"conv1": ConvBN(3, config.width, 7, 2)})
        self.res2, self.res3, self.res4 = (ResNetStage(config, stage) for stage in (2, 3, 4))
        self.out_channels, self.strides = (
            {"res4": config.get_out_channels(4)},
            {"res4": RES4_STRIDE},
        )

    @property
    def blocks(self) -> list[Block]:
        return [*self.res2.blocks, *self.res3.blocks, *self.res4.blocks]

    def forward(self, images: ImageList, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Return "res4": [B, C, h, w] in `dtype`. Its values on the padding are undefined."""
        mask = images.compute_valid_mask(images.tensor.permute(0, 3, 1, 2), stride=1)
        mask = None if mask is None else mask.to(dtype)
        with cache_fused_weights(self, dtype):
            features = self.run_stem(images.tensor, mask, dtype)
            return {"res4": run_blocks(self.blocks, features, _subsample(mask, 4))}

    def run_stem(self, pixels: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Map RGB `pixels` [B, H, W, 3] in uint8 to [B, C, ⌈H / 4⌉, ⌈W / 4⌉] in `dtype`."""
        pixels = (pixels.flip(-1) if self.is_bgr else pixels) - self.pixel_mean
        inputs = pixels.div_(self.pixel_std).to(dtype).permute(0, 3, 1, 2)
        if mask is None:
            features = self.stem["conv1"](inputs)
        else:
            features = self.stem["conv1"](inputs.mul_(mask)).mul_(_subsample(mask, 2))
        # ReLU commutes with max pooling, which leaves it a quarter of the values.
        return _apply_masked_relu(functional.max_pool2d(features, 3, 2, 1), _subsample(mask, 4))
