"""DINOv2's vision transformer (Oquab et al., 2023, arXiv 2304.07193), for inference only."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.modeling.backbones.specs import CHANNELS_PER_HEAD, CONVENTIONS, PATCH_SIZE
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.modeling.pretrained import locate_weights
from fsdet.modeling.serialization import load_strictly

PRETRAINED_GRID_SIZE = 37
CONVENTION = CONVENTIONS["torchvision"]

# Substitutions from the tensor names in Hugging Face's files to fsdet's, applied in order.
NAME_SUBSTITUTIONS = {
    r"^embeddings\.patch_embeddings\.projection": "embedding",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.": "",
    r"^layernorm": "norm",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "output",
    r"attention\.attention\.|mlp\.": "",
    r"layer_(scale\d)\.lambda1": r"\1",
}


class Block(nn.Module):
    """A pre-norm transformer block of `channels` with LayerScale."""

    cpu_class = "fsdet.modeling.backbones.cpu_modules:CpuBlock"
    linear = staticmethod(functional.linear)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(channels, eps=1e-6)
        self.norm2 = nn.LayerNorm(channels, eps=1e-6)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.output = nn.Linear(channels, channels)
        self.fc1 = nn.Linear(channels, 4 * channels)
        self.fc2 = nn.Linear(4 * channels, channels)
        self.scale1 = nn.Parameter(torch.full((channels,), 0.1))
        self.scale2 = nn.Parameter(torch.full((channels,), 0.1))

    def forward(self, tokens: Tensor, precision: torch.dtype) -> Tensor:
        """Map [B, N, C] to the same shape. The residual stream stays in fp32."""

        def apply_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
            weight, bias = layer.weight.to(precision), layer.bias.to(precision)
            return self.linear(inputs.to(precision), weight, bias)

        qkv = apply_linear(self.qkv, self.norm1(tokens)).unflatten(-1, (3, -1, CHANNELS_PER_HEAD))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = self.attend(queries, keys, values).transpose(1, 2).flatten(2)
        tokens = tokens.addcmul(self.scale1, apply_linear(self.output, attended))
        hidden = functional.gelu(apply_linear(self.fc1, self.norm2(tokens)))
        return tokens.addcmul(self.scale2, apply_linear(self.fc2, hidden))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Map three tensors [B, heads, N, 64] to one of that shape."""
        return functional.scaled_dot_product_attention(queries, keys, values)


class VisionTransformer(nn.Module):
    """A frozen ViT of `layers` blocks of `channels`, which outputs those in `read_layers`."""

    def __init__(self, layers: int, channels: int, read_layers: Sequence[int]) -> None:
        super().__init__()
        self.read_layers = read_layers  # counted from 1
        self.embedding = nn.Conv2d(3, channels, PATCH_SIZE, PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, channels))
        self.positions = nn.Parameter(torch.zeros(1, 1 + PRETRAINED_GRID_SIZE**2, channels))
        self.blocks = nn.ModuleList(Block(channels) for _ in range(layers))
        self.norm = nn.LayerNorm(channels, eps=1e-6)
        self.pixel_mean = nn.Buffer(torch.tensor(CONVENTION.mean), persistent=False)
        self.pixel_std = nn.Buffer(torch.tensor(CONVENTION.std), persistent=False)
        self.requires_grad_(False)

    def forward(self, images: Tensor, precision: torch.dtype) -> Tensor:
        """Map `images` [B, 14 H, 14 W, 3] in uint8 to the `read_layers`, [B, H, W, L × C].

        The output is fp16, like the feature cache, so that caching changes no result.
        """
        patch_tokens = self.compute_tokens(images, precision)[:, 1:]
        return torch.unflatten(patch_tokens, 1, [side // PATCH_SIZE for side in images.shape[1:3]])

    def compute_tokens(self, images: Tensor, precision: torch.dtype) -> Tensor:
        """Map `images` [..., 14 H, 14 W, 3] to [..., 1 + H × W, L × C], the class token first."""
        pixels = ((images - self.pixel_mean) / self.pixel_std).movedim(-1, -3)
        patch_maps = self.embedding(pixels.flatten(0, -4))
        patches = patch_maps.flatten(2).mT
        tokens = torch.cat([self.cls_token.expand(len(patches), -1, -1), patches], dim=1)
        tokens = tokens + self._interpolate_positions(*patch_maps.shape[2:])
        outputs = []
        for layer_number, block in enumerate(self.blocks[: max(self.read_layers)], 1):
            tokens = block(tokens, precision)
            if layer_number in self.read_layers:
                outputs.append(self.norm(tokens).half())
        return torch.cat(outputs, dim=-1).reshape(*images.shape[:-3], tokens.shape[1], -1)

    def _interpolate_positions(self, height: int, width: int) -> Tensor:
        """Return the position embeddings [1 + `height` × `width`, C]."""
        table = self.positions[:, 1:].unflatten(1, (PRETRAINED_GRID_SIZE, -1)).permute(0, 3, 1, 2)
        table = functional.interpolate(table, (height, width), mode="bicubic")
        return torch.cat([self.positions[0, :1], table[0].flatten(1).T])


def load_dinov2(backbone: VisionTransformer, pretrained: str) -> None:
    """Load `pretrained`, a Hugging Face model name or a path, into `backbone`."""
    size = f"{len(backbone.blocks)} layers of {backbone.embedding.out_channels} channels"
    weights = _convert_weights(read_tensors(locate_weights(pretrained)))
    load_strictly(backbone, weights, f"{pretrained} is not a DINOv2 with {size}")


def _convert_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename Hugging Face's `tensors`, and concatenate their query, key and value projections."""
    weights = {}
    for name, tensor in tensors.items():
        for pattern, replacement in NAME_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    weights.pop("mask_token", None)
    for name in [name for name in weights if ".query." in name]:
        qkv_names = [name.replace("query", part) for part in ("query", "key", "value")]
        if weights.keys() >= set(qkv_names):
            weights[name.replace("query", "qkv")] = torch.cat([*map(weights.pop, qkv_names)])
    return weights
