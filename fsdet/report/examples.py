"""Serialization of diagnostics, so that a report needs neither the data set nor the model."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fsdet.data.shots import Shot
from fsdet.evaluation.diagnostics import Diagnosis, Example
from fsdet.visualization.files import save_thumbnail

MAX_EXAMPLES_PER_KIND = 10
MAX_SHOT_EXAMPLES = 50


def serialize_diagnostics(
    diagnosis: Diagnosis,
    model_classes: Collection[str],
    novel_classes: Sequence[str],
    shots: Sequence[Shot],
    thumbnail_directory: Path,
) -> dict[str, Any]:
    """Return `diagnosis` as JSON: counts for `model_classes`, and examples of `novel_classes`.

    The examples include some of `shots`. Their images are saved into `thumbnail_directory`.
    """
    examples_by_kind = {
        "shots": _select_shot_examples(shots, novel_classes),
        **diagnosis.select_examples(novel_classes, MAX_EXAMPLES_PER_KIND),
    }
    class_counts = diagnosis.summarize_classes()
    return {
        **({"thresholded": True} if diagnosis.is_thresholded else {}),
        "classes": {name: counts for name, counts in class_counts.items() if name in model_classes},
        "examples": {
            kind: [_serialize_example(example, thumbnail_directory) for example in examples]
            for kind, examples in examples_by_kind.items()
        },
    }


def _select_shot_examples(shots: Sequence[Shot], classes: Sequence[str]) -> list[Example]:
    max_per_class = max(MAX_SHOT_EXAMPLES // len(classes), 1)
    examples = []
    for name in classes:
        class_shots = [shot for shot in shots if shot.label == name]
        examples += [
            Example(shot.sample, name, "shot", object_label=name, object_box=shot.box)
            for shot in class_shots[:max_per_class]
        ]
    return examples[:MAX_SHOT_EXAMPLES]


def _serialize_example(example: Example, thumbnail_directory: Path) -> dict[str, Any]:
    fields = dict(vars(example))
    sample = fields.pop("sample")
    return fields | {
        "image": sample.name,
        "size": [sample.width, sample.height],
        "thumbnail": save_thumbnail(thumbnail_directory, sample),
    }
