"""Any of fsdet's backbones as a frozen feature extractor, with one feature map per image."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fsdet.config.loader import load_model_config
from fsdet.config.parsing import BUNDLED
from fsdet.data.image_io import read_image
from fsdet.data.transforms import ImageTransform
from fsdet.engine.feature_cache import FeatureCache
from fsdet.engine.recipe import get_recipe_class
from fsdet.engine.runtime import Runtime
from fsdet.modeling.interfaces import DenseEncoder
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import IMAGENET_ONLY
from fsdet.ops.conv_bn import fuse_conv_bn
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike, compute_file_digest

INPUT_SIZE = 448  # of the built-in backbones, in pixels


class FrozenBackbone:
    """The backbone of `name`: a config in `configs/model`, or a model's file or directory.

    `pretrained` replaces a config's weights. Features are cached in the directory of `runtime`.
    """

    def __init__(self, name: PathLike, pretrained: PathLike | None, runtime: Runtime) -> None:
        pretrained_path = str(pretrained) if pretrained else None
        self.encoder, self.training_classes = _load_encoder(str(name), pretrained_path)
        self.name = Path(name).name
        self.runtime = runtime
        self.digest = self.encoder.digest
        self.channels = self.encoder.out_channels
        fuse_conv_bn(runtime.prepare(self.encoder.module).eval(), runtime.dtype)
        key_prefix = ["episodic", self.digest, self.encoder.layout, self.encoder.input_size]
        self.cache = FeatureCache[Path](
            lambda path: [*key_prefix, compute_file_digest(path)],
            self._compute_features,
            runtime,
            torch.float32,
        )

    def extract_features(self, path: Path) -> Tensor:
        """Return the fp32 feature map [G, G, C] of the image at `path`, resized to a square."""
        return self.cache.read_batch([path])[0]

    @torch.no_grad()
    def _compute_features(self, paths: Sequence[Path], workers: int) -> Iterator[Tensor]:
        size = (self.encoder.input_size, self.encoder.input_size)
        for path in paths:
            image = read_image(path)
            resized = ImageTransform((0, 0, *image.size), size).apply_image(image)
            images = ImageList.from_images([resized]).to(self.runtime.device)
            yield self.encoder.module(images, self.runtime.dtype)[0]


def _load_encoder(name: str, pretrained: str | None) -> tuple[DenseEncoder, tuple[str, ...]]:
    """Return the encoder of `name`, and the classes whose labels may have trained it."""
    config_names = sorted(path.stem for path in (BUNDLED / "model").glob("*.yaml"))
    if name in config_names:
        # detectron2's models have the same backbones as fsdet's.
        config = load_model_config(name.removeprefix("d2_").replace("_fpn", "_c4"))
        config.pretrained = pretrained or config.pretrained
        model = get_recipe_class(config, "base", None).create_model(config, ["unused"], seed=0)
        return model.build_dense_encoder(), ()
    if not Path(name).expanduser().exists():
        raise UserError(
            f"backbone must be a model's path or one of {', '.join(config_names)}, got {name}."
        )
    if pretrained:
        raise UserError(f"{name} contains its backbone's weights. Omit --pretrained.")
    model, stored_model = load_model(name)
    encoder = model.build_dense_encoder()
    is_untrained = stored_model.description.get("training", {}).get(IMAGENET_ONLY)
    training_classes = model.classes if encoder.saw_labels and not is_untrained else ()
    return encoder, training_classes
