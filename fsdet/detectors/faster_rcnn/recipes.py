"""Faster R-CNN's two stages. TFA, DeFRCN and the default differ in their settings alone."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from fsdet.config.solver import ALL_BUT_HEAD, select_schedule
from fsdet.data.sampler import SampleRequest
from fsdet.detectors.faster_rcnn.box_predictor import BoxPredictor, PredictorLoss
from fsdet.detectors.faster_rcnn.calibration import PrototypicalCalibration
from fsdet.detectors.faster_rcnn.config import (
    FasterRCNNBaseConfig,
    FasterRCNNConfig,
    FasterRCNNFinetuneConfig,
)
from fsdet.detectors.faster_rcnn.feature_statistics import (
    FeatureStatistics,
    collect_features,
    measure_statistics,
)
from fsdet.detectors.faster_rcnn.head_expansion import (
    build_new_predictor,
    copy_class_weights,
    expand_predictor,
)
from fsdet.detectors.faster_rcnn.initialization import build_calibration, build_detector
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.detectors.faster_rcnn.novel_weights import prepare_novel_training
from fsdet.detectors.faster_rcnn.roi_cache import (
    RoICache,
    RoICacheBuilder,
    count_roi_bytes,
)
from fsdet.detectors.faster_rcnn.roi_heads import LabeledRoIFeatures
from fsdet.detectors.faster_rcnn.roi_loss import LossContext, build_roi_losses
from fsdet.detectors.faster_rcnn.stacking import train_in_stacks
from fsdet.engine.recipe import FinetuneJob, Recipe, TrainData
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import PRETRAINED_GROUP, ParameterGroup, StageLoader, TrainStage
from fsdet.modeling.backbones.resnet import compile_blocks
from fsdet.modeling.interfaces import DetectionModel
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.structures.batch import Batch
from fsdet.utils.errors import UserError

logger = logging.getLogger(__name__)


class _EndToEndRecipe(Recipe):
    def build_stages(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime
    ) -> Iterator[TrainStage]:
        self.freeze_modules(model)
        yield self.build_end_to_end_stage(model, data, runtime)

    def build_end_to_end_stage(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime
    ) -> TrainStage:
        """Return the stage that trains all of `model` that is not frozen, on images."""
        if runtime.compile:
            if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
                raise UserError(
                    "compile=true needs a C compiler. Install gcc, or set compile=false."
                )
            compile_blocks(model)
        config, predictor_loss = self.config, self.build_predictor_loss(model, data)

        def compute_losses(batch: Batch, step: int) -> dict[str, Tensor]:
            rpn_losses, rois = model.compute_rois(
                batch, config.proposal_gradient, config.region_gradient, config.rois_per_image
            )
            predictor_losses: dict[str, Tensor] = predictor_loss(rois, step)
            return rpn_losses | predictor_losses

        return TrainStage(
            model,
            compute_losses,
            _fix_micro_batch_size(self.build_loader(model, data, runtime), predictor_loss),
            self.solver,
            {PRETRAINED_GROUP: ParameterGroup(list(model.pretrained_layers.parameters()))},
            auxiliary=predictor_loss.plugins or None,
            after_step=model.head.normalize_weights,
        )

    def build_predictor_loss(self, model: FasterRCNN, data: TrainData) -> PredictorLoss:
        """Return the loss on the RoIs, with the config's `losses`."""
        in_features, step_count = model.head.cls_score.in_features, self.solver.schedule.steps
        context = LossContext(in_features, model.classes, data.shot_count, step_count)
        plugins = build_roi_losses(self.config.losses, context, self.solver.seeds.weights)
        is_partly_labeled = getattr(self.config, "other_objects", None) == "unknown"
        return PredictorLoss(model.head, self.config.dropout, is_partly_labeled, plugins)


class FasterRCNNBaseRecipe(_EndToEndRecipe):
    config_type = FasterRCNNBaseConfig

    @classmethod
    def create_model(
        cls, config: FasterRCNNConfig, classes: Sequence[str], seed: int, classifier: str = "cosine"
    ) -> FasterRCNN:
        cosine = classifier == "cosine"
        return build_detector(config, classes, config.pretrained, cosine=cosine, seed=seed)

    def compute_artifacts(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime
    ) -> dict[str, dict[str, Tensor]]:
        # A trial of a few steps should not spend longer on this than on its training.
        max_images = self.solver.schedule.steps * self.solver.batch_size
        return {"statistics": vars(measure_statistics(model, data.samples, runtime, max_images))}


class FasterRCNNFinetuneRecipe(_EndToEndRecipe):
    config_type = FasterRCNNFinetuneConfig

    def build_head(self, data: TrainData) -> BoxPredictor:
        base, novel, seed = data.base_model.head, data.novel_classes, self.solver.seeds.weights
        cosine, trains_all = self.config.classifier == "cosine", self.config.classes == "all"
        if self.config.head == "new":
            classes = (*base.classes, *novel) if trains_all else novel
            return build_new_predictor(base, classes, seed, cosine=cosine)
        return expand_predictor(base, novel, seed, cosine=cosine, convert_base=trains_all)

    def freeze_modules(self, model: DetectionModel) -> None:
        """As in DeFRCN, the RoI head stays frozen unless `unfreeze` names it."""
        model.get_submodule("regions").requires_grad_(False)
        super().freeze_modules(model)

    def build_stages(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime
    ) -> Iterator[TrainStage]:
        if self.config.has_novel_stage:
            yield from self.build_novel_stage(model, data, runtime)
            model.requires_grad_(True)  # that stage froze the feature extractor
        self.freeze_modules(model)
        if self.config.trains_extractor:
            yield self.build_end_to_end_stage(model, data, runtime)
        elif self.count_cached_transforms(data, runtime):
            builder = data.shared.setdefault("roi_cache_builder", RoICacheBuilder())
            cache = self.fill_cache(model, data, runtime, builder)
            loader = cache.build_loader(self.solver.batch_size, runtime)
            yield self.build_head_stage(model, data, runtime, loader)
        else:
            logger.info("No feature cache is used, so the feature extractor runs at each step.")
            loader = self.build_uncached_loader(model, data, runtime)
            yield self.build_head_stage(model, data, runtime, loader)

    def build_novel_stage(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime
    ) -> Iterator[TrainStage]:
        """Yield TFA's stage on the novel shots alone, then copy its weights into `model`."""
        config = replace(
            self.config,
            classes="novel",
            head="new",
            classifier="linear",
            learning_rate=self.config.novel_learning_rate,
            frozen_through=ALL_BUT_HEAD,
            unfreeze=[],
            losses={},
        )
        schedule = select_schedule(self.config.novel_schedules, data.shot_count)
        schedule = schedule.stretch(min(schedule.steps, self.solver.schedule.steps))
        solver = replace(self.solver, title="Novel stage", config=config, schedule=schedule)
        recipe = FasterRCNNFinetuneRecipe(solver)
        samples = [sample for sample in data.select_samples(data.novel_classes) if sample.labels]
        novel_data = replace(data, samples=samples, shared={})
        novel_model = model.with_head(runtime.prepare(recipe.build_head(novel_data)))
        for stage in recipe.build_stages(novel_model, novel_data, runtime):
            yield replace(stage, name="novel")
        copy_class_weights(novel_model.head, model.head)

    def build_head_stage(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime, loader: StageLoader
    ) -> TrainStage:
        """Return the stage that trains the box predictor alone, on the RoIs of `loader`."""
        loss, after_step = self.build_predictor_loss(model, data), model.head.normalize_weights
        if self.config.keeps_base_weights:
            samples = data.select_samples(model.classes)
            shots = collect_features(model, samples, runtime, "Reading the shots")
            statistics, seed = _get_base_statistics(data, runtime), self.solver.seeds.weights
            loss, after_step = prepare_novel_training(
                loss, len(data.novel_classes), shots, statistics, seed
            )
        return TrainStage(
            model.head,
            loss,
            _fix_micro_batch_size(loader, loss),
            self.solver,
            auxiliary=loss.plugins or None,
            after_step=after_step,
        )

    def build_uncached_loader(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime
    ) -> StageLoader:
        """Return a loader of RoIs that runs the feature extractor at each step."""
        images, roi_count = self.build_images(model, data), self._count_rois(model)

        def load(micro_batches: Iterable[Sequence[SampleRequest]]) -> Iterator[LabeledRoIFeatures]:
            for batch in images.load(micro_batches, runtime.device, runtime.workers):
                yield model.eval().extract_labeled_features(batch, roi_count)

        return StageLoader(len(images.samples), load, images.compute_sort_key)

    def count_cached_transforms(self, data: TrainData, runtime: Runtime) -> int:
        """Return the augmented images to cache per support image, or 0 to use no cache."""
        model = data.base_model
        min_bytes = (
            len(data.samples) * self._count_rois(model) * count_roi_bytes(model, runtime.dtype)
        )
        if min_bytes > self.config.cache_megabytes * 2**20:
            return 0
        # An entry holds more RoIs than a step takes, so it has to be requested twice to pay.
        request_count = self.solver.schedule.steps * self.solver.batch_size // len(data.samples)
        return min(self.config.cache_views, request_count // 2) if self.config.cache else 0

    def fill_cache(
        self, model: FasterRCNN, data: TrainData, runtime: Runtime, builder: RoICacheBuilder
    ) -> RoICache:
        """Return the cached RoIs of `data`, reusing what `builder` holds."""
        return builder.fill(
            model,
            self.build_images(model, data),
            self.solver.seeds,
            self.count_cached_transforms(data, runtime),
            self.config.cache_megabytes * 2**20,
            runtime,
            self._count_rois(model),
        )

    def _count_rois(self, model: FasterRCNN) -> int:
        return int(self.config.rois_per_image or model.architecture.sampled_regions)

    def resolve_calibration(self, model_config: FasterRCNNConfig) -> str | None:
        """For "auto": the detector's ImageNet weights if they fit, or else torchvision's."""
        name, pretrained = self.config.calibration, model_config.pretrained
        if name != "auto":
            return str(name) if name else None
        if pretrained is None:
            return None
        path = Path(pretrained).expanduser()
        has_classifier = pretrained.startswith(("timm/", "torchvision/")) or (
            path.is_file() and "fc.weight" in read_tensors(path)
        )
        if has_classifier and model_config.has_resnet:
            return pretrained
        return f"torchvision/resnet{model_config.depth}"

    def build_calibration(self, weights: str, classes: Sequence[str]) -> PrototypicalCalibration:
        return build_calibration(weights, classes)

    @classmethod
    def train_together(cls, jobs: Sequence[FinetuneJob], runtime: Runtime) -> None:
        train_in_stacks(jobs, runtime)


def _fix_micro_batch_size(loader: StageLoader, loss: PredictorLoss) -> StageLoader:
    sizes = {getattr(plugin, "micro_batch_size", None) for plugin in loss.plugins.values()} - {None}
    if len(sizes) > 1:
        raise UserError(f"The losses need different micro-batch sizes, {sizes}. Make them equal.")
    return replace(loader, micro_batch_size=sizes.pop(), is_divisible=False) if sizes else loader


def _get_base_statistics(data: TrainData, runtime: Runtime) -> FeatureStatistics:
    if "statistics" not in data.base_artifacts:  # as in a converted model
        measured = measure_statistics(data.base_model, data.base_samples, runtime)
        data.base_artifacts["statistics"] = vars(measured)
    return FeatureStatistics(**data.base_artifacts["statistics"])
