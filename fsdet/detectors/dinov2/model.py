"""A frozen DINOv2, whose patch features a small head turns into boxes and classes."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.data.transforms import Augmentation
from fsdet.detectors.dinov2.config import GRID_STEP, DINOv2Config
from fsdet.detectors.dinov2.grid import GridShape, unpack_features
from fsdet.detectors.dinov2.head import DINOv2Head, Patches
from fsdet.detectors.dinov2.pixels import PIXEL_CHANNELS, encode_pixels
from fsdet.modeling.backbones.specs import PATCH_SIZE
from fsdet.modeling.backbones.vit import VisionTransformer, load_dinov2
from fsdet.modeling.interfaces import DenseEncoder, FrozenBackboneModel, compute_weights_digest
from fsdet.structures.batch import Batch
from fsdet.structures.image_list import ImageList


class DINOv2Detector(FrozenBackboneModel):
    config_type = DINOv2Config
    base_recipe = "fsdet.detectors.dinov2.recipes:DINOv2BaseRecipe"
    finetune_recipe = "fsdet.detectors.dinov2.recipes:ReplayRecipe"
    learner = "fsdet.detectors.dinov2.learner:DINOv2Learner"

    architecture: DINOv2Config
    head: DINOv2Head

    def __init__(self, config: DINOv2Config, classes: Sequence[str]) -> None:
        super().__init__(config)
        # The attribute's name is the prefix of the backbone's tensors in every saved model.
        self.trunk = VisionTransformer(config.layers, config.channels, config.read_layers)
        self.head = DINOv2Head(config, classes)

    @property
    def input_size(self) -> int:
        return PATCH_SIZE * self.architecture.grid

    @property
    def test_transform(self) -> Augmentation:
        size = self.input_size
        if self.architecture.keep_aspect_ratio:
            return Augmentation([size], size, perimeter_step=GRID_STEP * PATCH_SIZE)
        return Augmentation([size], size, square=True)

    @property
    def feature_bytes(self) -> int:
        config = self.architecture
        channels = config.channels * len(config.read_layers) + PIXEL_CHANNELS * config.pixels
        return config.grid**2 * channels * torch.float16.itemsize

    def load_pretrained(self, name: str) -> None:
        load_dinov2(self.trunk, name)

    def compute_backbone_digest(self) -> str:
        """Return the SHA-256 of the backbone's weights."""
        return compute_weights_digest(self.trunk)

    def describe_encoder(self) -> list[Any]:
        pixels = ["pixels"] if self.architecture.pixels else []
        return [self.compute_backbone_digest(), self.architecture.read_layers, *pixels]

    @torch.no_grad()
    def extract_features(self, batch: Batch) -> Patches:
        groups = [maps.to(self.precision) for maps in self._run_backbone(batch.images)]
        return Patches(groups, batch.original_sizes)

    def encode_images(self, images: ImageList) -> Tensor:
        """Return the patch features of `images` in the cache's one shape, [B, G, G, L × C].

        An image's H × W patches come first in row-major order, and zeros follow them.
        """
        grid_size = self.architecture.grid
        groups = [maps.flatten(1, 2) for maps in self._run_backbone(images)]
        padded = [functional.pad(rows, (0, 0, 0, grid_size**2 - rows.shape[1])) for rows in groups]
        return torch.unflatten(torch.cat(padded), 1, (grid_size, grid_size))

    def wrap_features(self, features: Tensor, original_sizes: Tensor) -> Patches:
        shapes = [self.compute_grid_shape(*size) for size in original_sizes.tolist()]
        groups = [unpack_features(part, shape) for shape, part in _split_runs(shapes, features)]
        return Patches(groups, original_sizes)

    def compute_grid_shape(self, width: int, height: int) -> GridShape:
        """Return the patch grid of an image whose original size is `width` × `height`."""
        input_width, input_height = self.test_transform.sample_transform(width, height, 0).size
        return GridShape(input_height // PATCH_SIZE, input_width // PATCH_SIZE)

    def _run_backbone(self, images: ImageList) -> list[Tensor]:
        """Return features [b, H, W, L × C] in fp16 for each run of `images` of equal size."""
        groups = []
        for (width, height), padded in _split_runs(images.host_sizes, images.tensor):
            pixels = padded[:, :height, :width]
            maps = self.trunk(pixels, self.precision)
            if self.architecture.pixels:
                maps = torch.cat([encode_pixels(pixels), maps], dim=3)
            groups.append(maps)
        return groups

    def build_head(self, classes: Sequence[str]) -> DINOv2Head:
        with torch.random.fork_rng(devices=[]):
            return DINOv2Head(self.architecture, classes)

    @torch.no_grad()
    def expand_head(
        self, novel_classes: Sequence[str], seed: int, keep_classes: bool = True
    ) -> DINOv2Head:
        """The new prototypes are zero. Without `keep_classes`, they are the only ones."""
        base, kept_count = self.head, len(self.classes) if keep_classes else 0
        head = self.build_head((*base.classes[:kept_count], *novel_classes))
        # The first head's box head has seen the most images.
        head.boxes.load_state_dict(base.lineage[0].get_submodule("boxes").state_dict())
        head.rows[:kept_count], head.rows[kept_count:] = base.rows[:kept_count], 0
        head.thresholds[:kept_count] = base.thresholds[:kept_count]
        head.thresholds[kept_count:] = base.thresholds.mean(dim=0)
        return head

    def build_dense_encoder(self) -> DenseEncoder:
        config, digest = self.architecture, self.compute_backbone_digest()
        module = _LastLayer(self.trunk, self.input_size, config.channels)
        layout = max(config.read_layers)
        return DenseEncoder(module, self.input_size, config.channels, digest, layout, False)


def _split_runs[Key](keys: Sequence[Key], batch: Tensor) -> list[tuple[Key, Tensor]]:
    """Split `batch` [B, ...] into the runs whose `keys` are equal, and return each with its key."""
    runs = [list(run) for _, run in groupby(keys)]
    parts = batch.split([len(run) for run in runs])
    return [(run[0], part) for run, part in zip(runs, parts, strict=True)]


class _LastLayer(nn.Module):
    def __init__(self, backbone: VisionTransformer, input_size: int, channels: int) -> None:
        super().__init__()
        self.backbone, self.input_size, self.channels = backbone, input_size, channels

    def forward(self, images: ImageList, dtype: torch.dtype) -> Tensor:
        """Return [B, G, G, C] in fp16."""
        pixels = images.tensor[:, : self.input_size, : self.input_size]
        features: Tensor = self.backbone(pixels, dtype)
        return features[..., -self.channels :]
