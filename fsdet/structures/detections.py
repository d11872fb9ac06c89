"""The predicted boxes of one image, as `x1, y1, x2, y2` on the upright image."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from fsdet.structures.masks import Mask
from fsdet.structures.samples import BoolArray, FloatArray, to_box_array
from fsdet.utils.errors import UserError

DRAWING_THRESHOLD = 0.3  # the score from which a class without a stored threshold is shown

type Selection = slice | Sequence[int] | Sequence[bool] | np.ndarray


class Detection(NamedTuple):
    """One entry of `Detections`."""

    box: FloatArray  # [4]
    score: float
    label: str
    class_id: int | None  # None unless the `Detections` have `classes`
    mask: Mask | None


@dataclass(frozen=True, eq=False)
class Detections:
    """The N predicted boxes of one image, with their scores and class names."""

    boxes: FloatArray = field(default_factory=to_box_array)  # [N, 4]
    scores: FloatArray = field(default_factory=lambda: np.zeros(0, np.float32))  # [N]
    labels: Sequence[str] = ()  # [N]
    masks: Sequence[Mask | None] | None = None  # [N], for the boxes that a segmenter has seen
    classes: tuple[str, ...] = ()  # all of the model's

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Detection]:
        class_ids = self.class_ids.tolist() if self.classes else [None] * len(self)
        masks = self.masks or [None] * len(self)
        return map(Detection, self.boxes, self.scores.tolist(), self.labels, class_ids, masks)

    @overload
    def __getitem__(self, selection: int) -> Detection: ...

    @overload
    def __getitem__(self, selection: Selection) -> "Detections": ...

    def __getitem__(self, selection: int | Selection) -> "Detection | Detections":
        """Return the detection at an index, or those that a slice, indices or a mask select."""
        if isinstance(selection, int | np.integer):
            label = self.labels[selection]
            return Detection(
                self.boxes[selection],
                float(self.scores[selection]),
                label,
                self.classes.index(label) if self.classes else None,
                self.masks[selection] if self.masks else None,
            )
        indices = np.arange(len(self))[selection].tolist()
        return Detections(
            self.boxes[indices],
            self.scores[indices],
            [self.labels[index] for index in indices],
            None if self.masks is None else [self.masks[index] for index in indices],
            self.classes,
        )

    @property
    def class_ids(self) -> NDArray[np.int64]:
        """The index [N] of each label in `classes`."""
        indices = {name: index for index, name in enumerate(self.classes)}
        return np.array([indices[label] for label in self.labels], np.int64)

    def filter_by_score(self, threshold: float) -> "Detections":
        """Return the detections whose score is at least `threshold`."""
        return self[self.scores >= threshold]

    def match_classes(self, classes: Collection[str]) -> BoolArray:
        """Return the mask [N] of the detections whose label is in `classes`."""
        names = {classes} if isinstance(classes, str) else set(classes)
        return np.array([label in names for label in self.labels], dtype=bool)

    def select_classes(self, classes: Collection[str]) -> "Detections":
        """Return the detections whose label is in `classes`."""
        return self[self.match_classes(classes)]

    @staticmethod
    def concatenate(parts: Sequence["Detections"]) -> "Detections":
        """Concatenate one model's `parts`, and sort the result by descending score."""
        joined = Detections(
            np.concatenate([part.boxes for part in parts]),
            np.concatenate([part.scores for part in parts]),
            [label for part in parts for label in part.labels],
            classes=parts[0].classes,
        )
        if any(part.masks is not None for part in parts):
            masks = [mask for part in parts for mask in part.masks or [None] * len(part)]
            joined = replace(joined, masks=masks)
        return joined[np.argsort(-joined.scores, kind="stable")]

    def to_json(self) -> dict[str, Any]:
        """Return a dictionary of lists that `json.dumps` and `from_json` take."""
        content: dict[str, Any] = {
            "boxes": self.boxes.tolist(),
            "scores": self.scores.tolist(),
            "labels": list(self.labels),
            "classes": list(self.classes),
        }
        if self.masks is not None:
            content["masks"] = [mask and mask.to_json() for mask in self.masks]
        return content

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> "Detections":
        """Return the detections whose `to_json` is `content`."""
        masks = content.get("masks")
        return Detections(
            to_box_array(content["boxes"]),
            np.array(content["scores"], np.float32),
            list(content["labels"]),
            None if masks is None else [mask and Mask.from_json(mask) for mask in masks],
            tuple(content["classes"]),
        )

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`. A detection without a mask gets an empty one."""
        try:
            import supervision
        except ImportError as error:
            raise UserError("to_supervision needs `pip install supervision`.") from error
        masks = {index: mask for index, mask in enumerate(self.masks or ()) if mask is not None}
        pixels = None
        for index, mask in masks.items():
            if pixels is None:
                pixels = np.zeros((len(self), mask.height, mask.width), bool)
            pixels[index] = mask.to_array()
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=pixels,
            confidence=self.scores.copy(),
            class_id=self.class_ids,
            data={"class_name": np.array(self.labels, str)},
        )
