"""Validating and selecting the checkpoints of a finished fine-tuning run."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.evaluator import detect_all, save_validation_scores
from fsdet.engine.events import open_event_writer
from fsdet.engine.runtime import Runtime
from fsdet.modeling.interfaces import DetectionModel
from fsdet.structures.samples import Sample


@dataclass(frozen=True)
class FinetunedModel:
    """A fine-tuned `model` with its checkpoints and its `validation` samples."""

    model: DetectionModel
    checkpointer: Checkpointer
    validation: Sequence[Sample]

    def load_model_at(self, step: int) -> DetectionModel:
        """Return the model at `step`. Only the trained module, head or model, is copied."""
        if self.checkpointer.kind == "head":
            model = self.model.with_head(copy.deepcopy(self.model.head))
        else:
            model = copy.deepcopy(self.model)
        self.checkpointer.load_into(model, step)
        return model

    def get_kept_steps(self) -> dict[str, int]:
        """Return the steps of the "selected" and the "last" checkpoint."""
        return {
            "selected": self.checkpointer.select_step(),
            "last": self.checkpointer.list_steps()[-1],
        }


def validate_heads(
    base_model: DetectionModel,
    finetuned_models: Sequence[FinetunedModel],
    samples: Sequence[Sample],
    runtime: Runtime,
) -> None:
    """Score all unscored checkpoints in one pass of the feature extractor of `base_model`.

    Each of `finetuned_models` is scored on its validation images, which are among `samples`.
    """
    unscored_steps = runtime.run_on_main(
        lambda: [finetuned.checkpointer.list_unscored_steps() for finetuned in finetuned_models]
    )
    pending = list(zip(finetuned_models, unscored_steps, strict=True))
    heads = [finetuned.load_model_at(step).head for finetuned, steps in pending for step in steps]
    results = iter(detect_all(base_model, heads, samples, runtime, "Validating"))

    def save_scores() -> None:
        for finetuned, steps in pending:
            checkpointer = finetuned.checkpointer
            validation = finetuned.validation
            detections_by_step = {}
            for step in steps:
                by_sample = dict(zip(samples, next(results).detections, strict=True))
                detections_by_step[step] = [by_sample[sample] for sample in validation]
            with open_event_writer(checkpointer.directory, enabled=True) as writer:
                save_validation_scores(
                    detections_by_step, validation, finetuned.model.classes, checkpointer, writer
                )

    runtime.run_on_main(save_scores)
