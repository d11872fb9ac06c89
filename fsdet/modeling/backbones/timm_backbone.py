"""Any model of timm (Wightman, 2019) that has a feature map at a stride of 16."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.modeling.backbones.base import Backbone
from fsdet.modeling.pretrained import locate_weights
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError

STRIDE = 16
STAGE_STRIDES = {"none": 0, "stem": 2, "res2": 4, "res3": 8, "res4": 16}
# Each family spells "any input size" in its own way, and convolutional ones need nothing.
SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True},
    {"strict_img_size": False},
    {},
)


class TimmBackbone(Backbone):
    """The timm model `name`, such as convnext_tiny.in12k, up to its last map at a stride of 16."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        with torch.random.fork_rng(devices=[]):
            levels = _create_model(name).feature_info.get_dicts(("reduction", "num_chs"))
        matches = [index for index, level in enumerate(levels) if level["reduction"] == STRIDE]
        if not matches:
            strides = sorted({level["reduction"] for level in levels})
            raise UserError(
                f"timm/{name} has feature maps at the strides {strides}, and none at {STRIDE}. "
                "Choose another model.backbone."
            )
        # From the end, since a transformer lists only its last blocks.
        self.out_index = matches[-1] - len(levels)
        self.model = _create_model(name, out_indices=(self.out_index,))
        self.out_channels = {"res4": levels[matches[-1]]["num_chs"]}
        self.strides = {"res4": STRIDE}
        settings = self.model.pretrained_cfg
        self.pixel_mean = nn.Buffer(255 * torch.tensor(settings["mean"]), persistent=False)
        self.pixel_std = nn.Buffer(255 * torch.tensor(settings["std"]), persistent=False)
        self.tile_size: int | None = None
        if settings.get("fixed_input_size") and not self._accepts_any_size():
            self.tile_size = settings["input_size"][-1]

    def forward(self, images: ImageList) -> dict[str, Tensor]:
        pixels = self.normalize_pixels(images, self.pixel_mean, self.pixel_std)
        # Patch embeddings drop a remainder, and some models merge patches once more.
        multiple = self.tile_size or 2 * STRIDE
        pixels = functional.pad(
            pixels, (0, -pixels.shape[3] % multiple, 0, -pixels.shape[2] % multiple)
        )
        if self.tile_size is None:
            return {"res4": self._run_model(pixels)}
        # A model with one input size sees the image in tiles, which keeps the stride.
        strips = pixels.split(self.tile_size, dim=2)
        grid = [
            [self._run_model(tile) for tile in strip.split(self.tile_size, dim=3)]
            for strip in strips
        ]
        return {"res4": torch.cat([torch.cat(maps, dim=3) for maps in grid], dim=2)}

    def _run_model(self, pixels: Tensor) -> Tensor:
        """Map [B, 3, H, W] to [B, C, H / 16, W / 16]."""
        features: Tensor = self.model(pixels)[0]
        is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
        return features.permute(0, 3, 1, 2) if is_channels_last else features

    @torch.no_grad()
    def _accepts_any_size(self) -> bool:
        self.model.eval()
        try:
            self._run_model(torch.zeros(1, 3, 64, 96))
        except (AssertionError, RuntimeError):
            return False
        return True

    def check_exportable(self) -> None:
        if self.tile_size is not None:
            raise UserError(
                f"timm/{self.name} takes only {self.tile_size}-pixel tiles, whose count an ONNX "
                "graph cannot vary. Train with a model.backbone that takes any input size."
            )

    def load_pretrained(self, name: str | None) -> None:
        if name is None:
            return
        overlay = {"file": str(locate_weights(name))}
        try:
            pretrained = _create_model(
                self.name,
                out_indices=(self.out_index,),
                pretrained=True,
                pretrained_cfg_overlay=overlay,
            )
        except (RuntimeError, KeyError) as error:
            raise UserError(f"{name} holds no weights of timm/{self.name}: {error}") from error
        self.model.load_state_dict(pretrained.state_dict())

    def freeze_through(self, stage: str) -> None:
        """Freeze all up to the last module with the stride of `stage`, or for a ViT its patches."""
        stride = STAGE_STRIDES[stage]
        if stride == STRIDE:
            self.requires_grad_(False)
        levels = [level for level in self.model.feature_info.info if level["reduction"] <= stride]
        modules = [levels[-1]["module"]] if levels else ["patch_embed", "stem"]
        # timm flattens `stages.1` to `stages_1`.
        prefixes = [module.replace(".", "_") + "_" for module in modules]
        named = list(self.model.named_parameters())
        matches = [
            index
            for index, (name, _) in enumerate(named)
            if any(prefix in name.replace(".", "_") for prefix in prefixes)
        ]
        if stride and matches:
            for _, parameter in named[: matches[-1] + 1]:
                parameter.requires_grad_(False)


def _create_model(name: str, **options: Any) -> Any:
    try:
        import timm
    except ImportError as error:
        raise UserError(
            f"model.backbone=timm/{name} needs timm. Run `pip install 'fsdet[timm]'`."
        ) from error
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name}. `timm.list_models()` lists them.")
    try:
        for size_options in SIZE_OPTIONS[:-1]:
            with suppress(TypeError):
                return timm.create_model(name, features_only=True, **size_options, **options)
        return timm.create_model(name, features_only=True, **options)
    except RuntimeError as error:
        if options.get("pretrained"):
            raise
        raise UserError(f"timm/{name} cannot serve as a backbone: {error}") from error
