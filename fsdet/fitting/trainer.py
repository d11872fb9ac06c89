"""Training `fit`'s models at one resolution, on any subset of the images."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fsdet.data.augmented_images import is_flip_allowed
from fsdet.data.sampler import Seeds
from fsdet.engine.evaluator import detect_all
from fsdet.engine.learner import FitData
from fsdet.engine.runtime import Runtime
from fsdet.fitting.augmentation import augment_samples
from fsdet.fitting.resolution import Resolution
from fsdet.fitting.start import StartModel
from fsdet.inference.detector import Detector
from fsdet.modeling.interfaces import DetectionModel
from fsdet.structures.detections import Detections
from fsdet.structures.samples import Sample
from fsdet.utils.progress import track

DETECTIONS_PER_OBJECT = 3  # a head's capacity, relative to the most crowded training image


@dataclass(frozen=True)
class FitPlan:
    """What `fit` is to train, whatever the resolution."""

    start: StartModel
    new_classes: Sequence[str]
    retrained_classes: Sequence[str]
    partly_labeled: Collection[Sample]
    seed: int
    is_quick: bool

    @property
    def classes(self) -> list[str]:
        """The classes that train."""
        return [*self.retrained_classes, *self.new_classes]


class Trainer:
    """Follows `plan` on `samples` at `resolution`. Their features go to the cache of `runtime`."""

    def __init__(
        self, plan: FitPlan, samples: Sequence[Sample], resolution: Resolution, runtime: Runtime
    ) -> None:
        self.plan, self.tile, self.runtime = plan, resolution.tile, runtime
        learner_class, model = plan.start.learner_class, plan.start.model
        if resolution.input_scale != 1:
            side = round(resolution.input_scale * model.test_transform.short_sides[0])
            model = learner_class.resize_input(model, side)
        self.model: DetectionModel = runtime.prepare(model)
        allows_flip = is_flip_allowed([*plan.start.known_classes, *plan.new_classes])
        has_copies = not (plan.is_quick or learner_class.augments_itself)
        augmented = augment_samples(
            samples,
            resolution,
            model.test_transform,
            runtime.cache,
            seed=plan.seed if has_copies else None,
            allows_flip=allows_flip,
        )
        data = FitData(
            new_classes=plan.new_classes,
            retrained_classes=plan.retrained_classes,
            augmented=augmented,
            partly_labeled=[sample for sample in samples if sample in plan.partly_labeled],
            allows_flip=allows_flip,
            seeds=Seeds.derive(plan.seed, stage=2),
            keeps_classes=bool(plan.start.known_classes),
            artifacts=plan.start.stored.groups,
            is_quick=plan.is_quick,
        )
        self.learner = learner_class(self.model, data, runtime)

    def add_samples(self, samples: Sequence[Sample]) -> None:
        """Make `samples` available for training, without augmented copies."""
        data, resolution = self.learner.data, Resolution(1, self.tile)
        added = augment_samples(
            samples, resolution, self.model.test_transform, self.runtime.cache, None, False
        )
        data = replace(data, augmented={**data.augmented, **added})
        self.learner = type(self.learner)(self.model, data, self.runtime)

    def train_model(self, samples: Sequence[Sample], title: str) -> DetectionModel:
        """Return a model that is trained on `samples`. `title` names the progress."""
        head, known_classes = self.learner.train_head(samples, title), self.plan.start.known_classes
        max_objects = max(len(sample.labels) for sample in self.learner.data.list_augmented())
        head.capacity = DETECTIONS_PER_OBJECT * max_objects
        if self.plan.retrained_classes:
            head.capacity = max(other.capacity for other in (head, *self.model.head.lineage))
        if len(self.plan.retrained_classes) < len(known_classes):
            head.earlier = self.model.head
            head.retrained = [known_classes.index(name) for name in self.plan.retrained_classes]
        return self.model.with_head(head)

    def detect_samples(
        self, model: DetectionModel, samples: Sequence[Sample], title: str
    ) -> list[Detections]:
        """Return the detections of `model` in `samples`. `title` names the progress."""
        if self.tile is None:
            return detect_all(model, [model.head], samples, self.runtime, title)[0].detections
        # The stored thresholds of classes that are being retrained must not apply.
        detector, min_score = Detector(model, self.runtime), model.architecture.score_threshold
        tracked = track(samples, title, len(samples))
        return [detector.predict(sample.path, min_score, self.tile) for sample in tracked]
