"""Exporting detections as Label Studio's tasks with predictions, and their labelling interface."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from fsdet.structures.detections import Detections

LOCAL_FILES_URL = "/data/local-files/?d="
IMAGE_FIELD, LABEL_CONTROL = "image", "label"


def build_task(image_path: str, size: tuple[int, int], detections: Detections) -> dict[str, Any]:
    """Return the task of the image of `size` at `image_path`, below the server's document root."""
    width, height = size
    results = []
    for index, detection in enumerate(detections):
        left, top, right, bottom = detection.box.tolist()
        value = {
            "x": 100 * left / width,
            "y": 100 * top / height,
            "width": 100 * (right - left) / width,
            "height": 100 * (bottom - top) / height,
            "rotation": 0,
            "rectanglelabels": [detection.label],
        }
        results.append({
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": LABEL_CONTROL,
            "to_name": IMAGE_FIELD,
            "original_width": width,
            "original_height": height,
            "score": detection.score,
            "value": value,
        })  # fmt: skip
    return {
        "data": {IMAGE_FIELD: LOCAL_FILES_URL + quote(os.fsencode(image_path))},
        "predictions": [{"model_version": "fsdet", "result": results}],
    }


def build_labeling_config(classes: Sequence[str]) -> str:
    """Return the XML of an interface for boxes of `classes`."""
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=IMAGE_FIELD, value=f"${IMAGE_FIELD}", zoom="true")
    labels = ElementTree.SubElement(view, "RectangleLabels", name=LABEL_CONTROL, toName=IMAGE_FIELD)
    for name in classes:
        ElementTree.SubElement(labels, "Label", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
