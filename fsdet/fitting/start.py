"""The model that `fit` starts from, and which classes it is to train."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdet.data.folds import VOC_CLASSES, select_seen_classes
from fsdet.engine.learner import Learner
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.loading import load_model
from fsdet.modeling.provenance import SHIPPED_START, descends_from_shipped_head
from fsdet.modeling.serialization import IMAGENET_ONLY, StoredFile, resolve_model_file
from fsdet.structures.samples import Sample, list_class_names
from fsdet.utils.errors import UserError
from fsdet.utils.io import PathLike, compute_file_digest, compute_short_digest
from fsdet.utils.plugins import SHIPPED_MODEL_LOADER, load_object

IMAGE_DIGESTS = "image_digests"  # in a model's metadata, of the images that any `fit` gave it


@dataclass(frozen=True)
class StartModel:
    """The shipped model, or the user's at `path`."""

    model: DetectionModel
    stored: StoredFile
    learner_class: type[Learner]
    path: PathLike | None

    @property
    def known_classes(self) -> Sequence[str]:
        """The classes that the fitted model keeps."""
        return self.model.classes if self.path else ()

    @property
    def training(self) -> dict[str, Any]:
        """The model file's metadata."""
        return dict(self.stored.description.get("training", {}))

    def select_seen_images(self, samples: Sequence[Sample]) -> set[Sample]:
        """Return those of `samples` that the model's file lists as trained on."""
        digests = set(self.training.get(IMAGE_DIGESTS, ()))
        return {sample for sample in samples if compute_short_digest(sample.content) in digests}

    def describe_origin(self, classes: Sequence[str], samples: Sequence[Sample]) -> dict[str, Any]:
        """Return what the weights have seen after `classes` in `samples`, for `fit.json`."""
        uses_shipped_head, name = True, SHIPPED_START
        if self.path:
            name = f"SHA-256 {compute_file_digest(resolve_model_file(self.path))}"
            uses_shipped_head = descends_from_shipped_head(self.training)
        digests = {compute_short_digest(sample.content) for sample in samples}
        return {
            "start": name,
            "uses_shipped_head": uses_shipped_head,
            "pretrained_classes": select_seen_classes(
                classes, VOC_CLASSES if uses_shipped_head else ()
            ),
            IMAGE_DIGESTS: sorted(digests.union(self.training.get(IMAGE_DIGESTS, ()))),
        }

    def split_classes(
        self, samples: Sequence[Sample], retrain: bool, data_path: Path
    ) -> tuple[list[str], list[str]]:
        """Return the new classes of `samples`, read from `data_path`, and the retrained ones.

        Known classes are retrained if there is no new one, or with `retrain`.
        """
        names = list_class_names(sample.ignore_crowds() for sample in samples)
        if not names:
            raise UserError(f"The labels in {data_path} contain no usable box. Label some objects.")
        new_classes = [name for name in names if name not in self.known_classes]
        old_classes = [name for name in names if name in self.known_classes]
        if new_classes and not retrain:
            return new_classes, []
        if old_classes and not self.learner_class.supports_retraining:
            raise UserError(
                f"The model already has {', '.join(old_classes)}, and for this detector --from "
                "only adds classes. To retrain them, omit --from."
            )
        return new_classes, old_classes


def load_start_model(path: PathLike | None, pretrained: PathLike | None) -> StartModel:
    """Load the model at `path`, or else the shipped one with any `pretrained` backbone."""
    if not path:
        model = load_object(SHIPPED_MODEL_LOADER)(str(pretrained) if pretrained else None)
        stored = StoredFile({}, {})
    elif pretrained:
        raise UserError(f"{path} already contains a backbone. Omit --pretrained.")
    else:
        model, stored = load_model(path)
    if stored.description.get("training", {}).get(IMAGENET_ONLY):
        raise UserError(f"{path} contains only ImageNet weights. Pass a trained detector.")
    learner_class = load_object(model.learner)
    if learner_class is None:
        raise UserError(f"{type(model).__name__} has no learner, which `fit --from` needs.")
    return StartModel(model, stored, learner_class, path or None)
