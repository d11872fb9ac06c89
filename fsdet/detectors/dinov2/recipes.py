"""The DINOv2 detector's two stages. Both train the whole head, on cached features."""

import copy
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fsdet.data.sampler import SampleRequest, derive_seed
from fsdet.detectors.dinov2.adaptation import build_adaptation_stages
from fsdet.detectors.dinov2.config import DINOv2BaseConfig, DINOv2FinetuneConfig
from fsdet.detectors.dinov2.head import DINOv2Head
from fsdet.detectors.dinov2.loader import (
    PatchLoader,
    Reader,
    build_reader,
    compute_class_prototypes,
)
from fsdet.detectors.dinov2.losses import (
    LabeledPatches,
    PatchBatch,
    compute_patch_losses,
    find_known_objects,
)
from fsdet.detectors.dinov2.model import DINOv2Detector
from fsdet.detectors.dinov2.pseudo_labels import correct_pseudo_labels, generate_pseudo_labels
from fsdet.detectors.dinov2.verification import verify_pseudo_labels
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.recipe import Recipe, TrainData
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import PRETRAINED_GROUP, ParameterGroup, StageLoader, TrainStage
from fsdet.modeling.segmenter import load_segmenter
from fsdet.structures.samples import Sample

logger = logging.getLogger(__name__)

INITIALIZATION_IMAGES, PATCH_STEP = 400, 7


class DINOv2BaseRecipe(Recipe):
    config_type = DINOv2BaseConfig

    def build_stages(
        self, model: DINOv2Detector, data: TrainData, runtime: Runtime
    ) -> Iterator[TrainStage]:
        head, samples, solver = model.head, data.samples, self.solver
        positions = range(min(solver.schedule.steps * solver.batch_size, len(samples)))
        used = [samples[solver.seeds.get_request(p, len(samples)).sample] for p in positions]
        cache = open_model_cache(model, runtime)
        cache.fill(used, model.feature_bytes)
        read = build_reader(model, cache)
        patches = PatchLoader.from_config(read, samples, model, self.config)
        yield TrainStage(
            head,
            lambda batch, step: compute_patch_losses(head, batch),
            StageLoader(len(samples), patches.load),
            solver,
            {PRETRAINED_GROUP: ParameterGroup([head.rows])},
            initialize=partial(_initialize_head, head, read, used[:INITIALIZATION_IMAGES]),
        )


@torch.no_grad()
def _initialize_head(head: DINOv2Head, read: Reader, samples: Sequence[Sample]) -> None:
    # Each image gives other locations, so that no part of the grid counts for more.
    patches = [
        read(sample).flatten(0, 1)[index % PATCH_STEP :: PATCH_STEP].cpu().clone()
        for index, sample in enumerate(samples)
    ]
    head.boxes.reading.fit_pca(torch.cat(patches))
    prototypes = compute_class_prototypes(head, read, samples)
    head.rows.copy_(prototypes.where(prototypes.any(dim=1, keepdim=True), head.rows))


class ReplayRecipe(Recipe):
    """Each support image comes with base images, which keep the base classes and the background.

    Before that, each of any rounds trains a head that pseudo-labels more novel objects.
    """

    config_type = DINOv2FinetuneConfig

    def build_head(self, data: TrainData) -> DINOv2Head:
        keeps_classes = self.config.head == "grown" or self.config.classes == "all"
        head: DINOv2Head = data.base_model.expand_head(data.novel_classes, 0, keeps_classes)
        return head

    def build_stages(
        self, model: DINOv2Detector, data: TrainData, runtime: Runtime
    ) -> Iterator[TrainStage]:
        if self.config.head == "new":
            yield from build_adaptation_stages(model, data, self.solver, runtime)
            return
        config, read = self.config, build_reader(model, open_model_cache(model, runtime))
        support = samples = data.select_samples(model.classes)
        round_count = config.mining_rounds if config.uses_pseudo_labels(data.shot_count) else 0
        for round_index in range(round_count):
            labeler = model.with_head(copy.deepcopy(model.head))
            stage = self.build_replay_stage(labeler.head, samples, data, read, runtime)
            schedule = self.solver.schedule.stretch(config.mining_steps * 2**round_index)
            solver = replace(self.solver, title="Learning to label", schedule=schedule)
            yield replace(stage, solver=solver, name=f"mining{round_index or ''}")

            max_per_class = math.ceil(config.mined_boxes / 2 ** (round_count - 1 - round_index))
            labeled = self.label_images(labeler, max_per_class, data, read, runtime)
            # The shots are repeated, since only their edges are exact.
            odds = config.shot_fraction / (1 - config.shot_fraction)
            samples = support * max(round(odds * len(labeled) / len(support)), 1) + labeled
        yield self.build_replay_stage(model.head, samples, data, read, runtime)

    def label_images(
        self,
        labeler: DINOv2Detector,
        max_per_class: int,
        data: TrainData,
        read: Reader,
        runtime: Runtime,
    ) -> list[Sample]:
        """Return the images in which `labeler` finds its best `max_per_class` novel objects."""
        config, novel = self.config, data.novel_classes
        pool = data.base_samples if config.mining_images == "base" else data.unlabeled_samples
        labeled = generate_pseudo_labels(labeler, read, pool, novel, max_per_class, runtime)
        if config.verification:
            labeled = verify_pseudo_labels(labeler, labeled, data.samples, novel, runtime)
        if config.segmenter:
            key = f"segmenter {config.segmenter}"
            if key not in data.shared:
                data.shared[key] = runtime.prepare(load_segmenter(config.segmenter))
            labeled = correct_pseudo_labels(data.shared[key], labeled, novel, runtime)
        count = sum(int(sample.match_classes(novel).sum()) for sample in labeled)
        logger.info(
            f"The model labelled {count} novel objects in {len(labeled)} "
            f"{config.mining_images} images."
        )
        return labeled

    def build_replay_stage(
        self,
        head: DINOv2Head,
        support: Sequence[Sample],
        data: TrainData,
        read: Reader,
        runtime: Runtime,
    ) -> TrainStage:
        """Initialize the novel prototypes of `head` from `support`, and return its stage."""
        config, base_head, replayed = self.config, data.base_model.head, data.base_samples
        prototypes = compute_class_prototypes(head, read, support)[base_head.background :]
        with torch.no_grad():
            head.rows[base_head.background :] = prototypes
        model = data.base_model.with_head(head)
        patches = PatchLoader.from_config(read, [*support, *replayed], model, config)

        def add_replay(request: SampleRequest) -> Iterator[SampleRequest]:
            yield request
            for index in range(config.replay):
                seeds = [
                    derive_seed(request.transform_seed, index, purpose) for purpose in range(3)
                ]
                yield SampleRequest(len(support) + seeds[0] % len(replayed), *seeds[1:])

        def load(micro_batches: Iterable[Sequence[SampleRequest]]) -> Iterator[PatchBatch]:
            return patches.load(
                [item for request in requests for item in add_replay(request)]
                for requests in micro_batches
            )

        @torch.no_grad()
        def compute_ignore_mask(group: LabeledPatches, features: Tensor) -> Tensor:
            """Base images hold unlabelled novel objects, and support images base objects."""
            similarities = (features.float() @ prototypes.T).amax(dim=2)
            ignore_mask: Tensor = similarities > config.resemblance
            # The patches around a shot resemble it too, and only they can teach where it ends.
            for index, sample_index in enumerate(group.sample_indices):
                if sample_index < len(support):
                    ignore_mask[index] = find_known_objects(base_head, features[index, None])
            return ignore_mask

        micro_batch_size = max(runtime.micro_batch_size // (1 + config.replay), 1)
        return TrainStage(
            head,
            lambda batch, step: compute_patch_losses(head, batch, compute_ignore_mask),
            StageLoader(len(support), load, micro_batch_size=micro_batch_size),
            self.solver,
            {PRETRAINED_GROUP: ParameterGroup(list(head.boxes.parameters()))},
        )
