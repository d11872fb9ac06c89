"""How `fit` trains the DINOv2 detector's head on a user's classes."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from fsdet.config.solver import StageConfig
from fsdet.detectors.dinov2.adaptation import find_unlabeled_objects, recenter_features
from fsdet.detectors.dinov2.config import GRID_STEP
from fsdet.detectors.dinov2.discriminant import Discriminant, fit_discriminant
from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.loader import IMAGES_IN_MEMORY, PatchLoader, build_reader
from fsdet.detectors.dinov2.losses import (
    LabeledPatches,
    compute_class_weights,
    compute_patch_losses,
    find_known_objects,
)
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.rescoring import add_rescoring
from fsdet.detectors.dinov2.shipped_head import load_general_negatives
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.learner import FitData, Learner
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver, StageLoader, TrainStage
from fsdet.modeling.backbones.specs import PATCH_SIZE
from fsdet.modeling.detection_head import DetectionHead
from fsdet.structures.samples import Sample

# Of the way from the background to a class. A patch beyond it may be of an unboxed object.
MAX_BACKGROUND_SIMILARITY = 0.3


class DINOv2Learner(Learner):
    config = StageConfig(
        optimizer="adamw", learning_rate=0.012, decay="cosine", weight_decay=0, clip_norm=5
    )
    min_steps = 200
    quick_steps = 30
    supports_retraining = supports_partial_labels = True

    def __init__(self, model: DINOv2Detector, data: FitData, runtime: Runtime) -> None:
        super().__init__(model, data, runtime)
        cache = open_model_cache(model, runtime)
        cache.fill(data.list_augmented(), model.feature_bytes)
        self.read = lru_cache(IMAGES_IN_MEMORY)(build_reader(model, cache))
        self.general_negatives = load_general_negatives(model)
        self.partly_labeled = set(data.list_augmented(data.partly_labeled))
        self.retrained = [model.classes.index(name) for name in data.retrained_classes]
        self.discriminant: Discriminant  # of the head in training

    @classmethod
    def resize_input(cls, model: DINOv2Detector, side: int) -> DINOv2Detector:
        grid = GRID_STEP * round(side / PATCH_SIZE / GRID_STEP)
        return model.with_config(replace(model.architecture, grid=grid))

    def build_stage(self, samples: Sequence[Sample], solver: Solver) -> TrainStage:
        head = self._initialize_head(samples)
        is_frozen = torch.tensor([name not in self.data.classes for name in head.classes])
        is_frozen = is_frozen.to(head.rows.device)[:, None]
        initial_values = {
            tensor: tensor.detach().clone() for tensor in (head.rows, head.thresholds)
        }

        def restore_frozen_classes() -> None:
            for parameter, values in initial_values.items():
                parameter.data.copy_(values.where(is_frozen, parameter.data))

        compute_ignore_mask = partial(self._compute_ignore_mask, samples)
        class_weights = compute_class_weights(samples, head.classes).to(head.rows.device)
        patches = PatchLoader(
            self.read,
            samples,
            head.classes,
            flip=self.data.allows_flip,
            has_pixels=self.model.architecture.pixels,
        )
        return TrainStage(
            head,
            lambda batch, step: compute_patch_losses(
                head, batch, compute_ignore_mask, class_weights
            ),
            StageLoader(len(samples), patches.load),
            solver,
            after_step=restore_frozen_classes,
        )

    @torch.no_grad()
    def _initialize_head(self, samples: Sequence[Sample]) -> DINOv2Head:
        """Return the head to train, with a closed-form classifier of its new classes."""
        model, data = self.model, self.data
        head: DINOv2Head = model.expand_head(data.new_classes, 0, data.keeps_classes)
        self.runtime.prepare(head)
        if self.retrained:
            source = statistics.mode(map(model.head.find_detecting_head, self.retrained))
            head.boxes.load_state_dict(source.boxes.state_dict())
        if not data.keeps_classes:  # otherwise the old prototypes need the old center
            recenter_features(head, self.read, samples)
        self.discriminant = fit_discriminant(head, self.read, samples)
        self.discriminant.initialize_classifier(head, head.background - len(data.new_classes))
        return head

    @torch.no_grad()
    def _compute_ignore_mask(
        self, samples: Sequence[Sample], group: LabeledPatches, features: Tensor
    ) -> Tensor:
        """Return the mask [B, N] of the `features` [B, N, C] that may be of unboxed objects."""
        ignore_mask = torch.zeros_like(features[..., 0], dtype=torch.bool)
        if self.data.keeps_classes:  # the user may not have labelled what the model knows already
            ignore_mask |= find_known_objects(self.model.head, features, self.retrained)
        if self.partly_labeled:
            flags = [samples[index] in self.partly_labeled for index in group.sample_indices]
            is_partly_labeled = torch.tensor(flags).to(features.device, non_blocking=True)
            ignore_mask |= is_partly_labeled[:, None] & find_unlabeled_objects(
                self.discriminant, MAX_BACKGROUND_SIMILARITY, group, features
            )
        return ignore_mask

    def finish_head(self, head: DetectionHead, samples: Sequence[Sample]) -> None:
        assert isinstance(head, DINOv2Head)
        exemplars = []
        for class_index in self.retrained:
            classifier = self.model.head.find_detecting_head(class_index).box_classifier
            if classifier is not None:
                exemplars.append(classifier.get_exemplars(class_index))

        def find_sure_background(sample: Sample, features: Tensor) -> Tensor:
            similarities = self.discriminant.compute_similarities(features).amax(dim=1)
            is_fully_labeled = sample not in self.partly_labeled
            return (similarities < MAX_BACKGROUND_SIMILARITY) | is_fully_labeled

        images = [self.data.augmented[sample] for sample in samples]
        add_rescoring(
            head, self.read, images, exemplars, find_sure_background, self.general_negatives
        )
