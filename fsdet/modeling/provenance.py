"""Which labelled classes a model's weights have seen, from its training metadata."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fsdet.data.folds import VOC_CLASSES

SHIPPED_START = "fsdet's own head"  # its name in `fit.json`


def descends_from_shipped_head(training: Mapping[str, Any]) -> bool:
    """Return whether the model with the metadata `training` started from the head fsdet ships."""
    return any(
        stage.get("uses_shipped_head", stage.get("start") == SHIPPED_START)
        for stage in _walk_stages(training)
    )


def list_trained_classes(classes: Sequence[str], training: Mapping[str, Any]) -> set[str]:
    """Return a model's `classes`, and those of the earlier stages that `training` records."""
    trained_classes = set(classes)
    for stage in _walk_stages(training):
        trained_classes.update(stage.get("classes", ()))
        trained_classes.update(stage.get("protocol", {}).get("base_classes", ()))
    if descends_from_shipped_head(training):
        trained_classes.update(VOC_CLASSES)
    return trained_classes


def _walk_stages(training: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    while training:
        yield training
        training = training.get("protocol", {}).get("base_stage", {})
