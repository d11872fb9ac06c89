"""CDFSL-V: cross-domain few-shot learning for videos (Samarasinghe et al., ICCV 2023).

This follows the paper: masked pretraining on base and unlabelled novel clips, a curriculum from the
base labels to a teacher's pseudo-labels for the novel clips, and logistic regression per episode.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdet.engine.stage import LearningRates
from fsdet.video.methods import videomae
from fsdet.video.methods.logistic_regression import compute_logistic_logits
from fsdet.video.methods.method import Method, Settings
from fsdet.video.stages import ClipBatch, Objective, StageSpec, TrainDataset

MASK_RATIO = 0.9
TEACHER_TEMPERATURE = 0.1
TEACHER_MOMENTUM = 0.9
MAX_GRADIENT_NORM = 5


@dataclass
class CDFSLVSettings(Settings):
    """The `masked_` settings are for pretraining, and their counterparts for the curriculum."""

    frames: int = 16
    size: int = 112
    channels: int = 384
    layers: int = 12
    decoder_layers: int = 4
    masked_epochs: int = 400
    masked_batch_size: int = 32
    masked_learning_rate: float = 0.1
    epochs: int = 200
    batch_size: int = 16  # base clips; a batch also has as many novel clips
    learning_rate: float = 0.01
    use_adamw: bool = False  # in both stages, instead of the paper's SGD

    def __post_init__(self) -> None:
        size, frames = videomae.TUBELET_SIZE, videomae.TUBELET_FRAMES
        if self.size % size or self.frames % frames:
            raise ValueError(
                f"size must be a multiple of {size}, and frames a multiple of {frames}"
            )
        if self.channels != 64 and self.channels % 128:
            raise ValueError(f"channels must be 64 or a multiple of 128, got {self.channels}")


def compute_consistency_weight(progress: float) -> float:
    """Return the paper's λ at `progress`, the completed fraction of the curriculum."""
    return 0.5 + math.atan(10 * (progress - 0.5)) / math.pi


class CDFSLV(Method):
    """Logistic regression on the features [B, D] of a VideoMAE encoder."""

    name = "cdfsl_v"
    title = "CDFSL-V"
    defaults = CDFSLVSettings()
    needs_unlabelled = True
    settings: CDFSLVSettings

    def __init__(self, settings: CDFSLVSettings) -> None:
        super().__init__(settings)
        self.encoder = videomae.Encoder(settings.channels, settings.layers)

    def embed_features(self, features: Tensor) -> Tensor:
        with self.autocast():
            embeddings: Tensor = self.encoder(features)  # no layer is frozen, so they are pixels
        return embeddings

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        return compute_logistic_logits(support, query)

    def build_stages(self, dataset: TrainDataset) -> Iterator[StageSpec]:
        yield self.build_masked_stage(dataset)
        yield self.build_curriculum_stage(dataset)

    def build_masked_stage(self, dataset: TrainDataset) -> StageSpec:
        """Return masked autoencoder pretraining on all clips of `dataset`."""
        settings = self.settings
        decoder = videomae.Decoder(settings.channels, settings.decoder_layers)
        rates = LearningRates(settings.masked_learning_rate, settings.masked_learning_rate)

        def compute_losses(batch: ClipBatch) -> dict[str, Tensor]:
            visible, masked = videomae.sample_tube_mask(batch.clips, MASK_RATIO)
            with self.autocast():
                return {"pixels": decoder(self.encoder, batch.clips, visible, masked)}

        return StageSpec(
            "masked",
            Objective(nn.ModuleList([self, decoder]), compute_losses),
            dataset.load_without_label,
            sample_count=len(dataset.clips) + len(dataset.unlabelled_clips),
            epochs=settings.masked_epochs,
            batch_size=settings.masked_batch_size,
            get_learning_rates=lambda _: rates,
            optimizer="adamw" if settings.use_adamw else "sgd",
            momentum=0.9 if settings.use_adamw else 0,
        )

    def build_curriculum_stage(self, dataset: TrainDataset) -> StageSpec:
        """Return student-teacher training on the labelled and unlabelled clips of `dataset`."""
        settings = self.settings
        clip_count = len(dataset.clips)
        student = nn.Sequential(self.encoder, nn.Linear(settings.channels, dataset.class_count))
        teacher = copy.deepcopy(student).requires_grad_(False)
        student_encoder, student_head = student
        teacher_encoder, teacher_head = teacher

        def get_consistency_weight(samples_seen: int) -> float:
            epoch = samples_seen // clip_count
            return compute_consistency_weight(epoch / settings.epochs)

        def get_learning_rates(samples_seen: int) -> LearningRates:
            head_rate = settings.learning_rate * (1 - get_consistency_weight(samples_seen))
            return LearningRates(head_rate, settings.learning_rate)

        def compute_losses(batch: ClipBatch) -> dict[str, Tensor]:
            base, weak, strong = batch.clips.unbind(dim=1)
            with self.autocast():
                teacher_features = teacher_encoder(weak)
                student_features = student_encoder(torch.cat([base, strong]))
            targets = (teacher_head(teacher_features) / TEACHER_TEMPERATURE).softmax(dim=1)
            base_logits, novel_logits = student_head(student_features).chunk(2)
            consistency_loss = functional.cross_entropy(novel_logits, targets, reduction="none")
            consistency_weight = get_consistency_weight(batch.first_request.position)
            return {
                "classes": functional.cross_entropy(base_logits, batch.labels, reduction="none"),
                "consistency": consistency_weight * consistency_loss,
            }

        @torch.no_grad()
        def update_teacher() -> None:
            for average, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
                average.lerp_(parameter, 1 - TEACHER_MOMENTUM)

        objective = Objective(
            nn.ModuleList([student, teacher]),
            compute_losses,
            after_step=update_teacher,
            pretrained_parameters=list(self.encoder.parameters()),
        )
        return StageSpec(
            "curriculum",
            objective,
            dataset.load_semi_supervised,
            sample_count=clip_count,
            epochs=settings.epochs,
            batch_size=settings.batch_size,
            get_learning_rates=get_learning_rates,
            optimizer="adamw" if settings.use_adamw else "nesterov",
            clip_norm=MAX_GRADIENT_NORM,
        )
