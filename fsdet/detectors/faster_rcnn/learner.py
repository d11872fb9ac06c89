"""How `fit --from` adds classes to Faster R-CNN: only their weights in the box predictor train."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fsdet.config.solver import StageConfig
from fsdet.data.loader import ImageLoader
from fsdet.detectors.faster_rcnn.box_predictor import BoxPredictor, PredictorLoss
from fsdet.detectors.faster_rcnn.feature_statistics import FeatureStatistics, fit_statistics
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.detectors.faster_rcnn.novel_weights import prepare_novel_training
from fsdet.detectors.faster_rcnn.roi_cache import RoICacheBuilder
from fsdet.engine.learner import FitData, Learner
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import Solver, StageLoader, TrainStage
from fsdet.structures.batch import IGNORED
from fsdet.structures.samples import Sample

MIN_CACHE_ENTRIES, MAX_CACHE_BYTES = 32, 2**32


class FasterRCNNLearner(Learner):
    config = StageConfig(learning_rate=0.008, decay="cosine", weight_decay=5e-4, crop=0.1)
    min_steps = 1000
    augments_itself = True

    def __init__(self, model: FasterRCNN, data: FitData, runtime: Runtime) -> None:
        super().__init__(model, data, runtime)
        expanded, samples = model.with_head(self._expand_head()), data.list_augmented()
        augmentation = model.build_train_transform(data.allows_flip, self.config.crop)
        images = ImageLoader(samples, expanded.classes, augmentation)
        transform_count = math.ceil(MIN_CACHE_ENTRIES / len(samples))
        self.cache = RoICacheBuilder().fill(
            expanded, images, data.seeds, transform_count, MAX_CACHE_BYTES, runtime
        )
        self.entries = dict(zip(samples, self.cache.entry_indices, strict=True))

    def _expand_head(self) -> BoxPredictor:
        head: BoxPredictor = self.model.expand_head(self.data.new_classes, self.data.seeds.weights)
        return self.runtime.prepare(head)

    def build_stage(self, samples: Sequence[Sample], solver: Solver) -> TrainStage:
        head, novel_count = self._expand_head(), len(self.data.new_classes)
        names = [sample.name for sample in samples]
        entry_indices = [self.entries[sample] for sample in samples]
        cache = replace(self.cache, names=names, entry_indices=entry_indices)
        indices = torch.tensor(entry_indices).flatten()
        features, labels = cache.features[indices].flatten(0, 1), cache.labels[indices].flatten()
        is_novel = (labels >= head.background - novel_count) & (labels < head.background)
        if "statistics" in self.data.artifacts:
            statistics = FeatureStatistics(**self.data.artifacts["statistics"])
        else:  # the user's images give the negatives
            is_negative = ~is_novel & (labels != IGNORED)
            negatives = features[is_negative].float().cpu(), labels[is_negative].cpu()
            statistics = fit_statistics(*negatives, head.background)
        shots = features[is_novel].float(), labels[is_novel]
        loss, after_step = prepare_novel_training(
            PredictorLoss(head), novel_count, shots, statistics, solver.seeds.weights
        )
        loader = StageLoader(len(samples), cache.load)
        return TrainStage(head, loss, loader, solver, after_step=after_step)
