"""No default recipe trains on a novel label other than its shots."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from helpers import (
    NOVEL_SHAPES,
    assert_same_weights,
    build_dinov2_arguments,
    build_train_arguments,
    read_results,
)

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def disturb_other_boxes(root, shots):
    """Move or delete, in turn, each novel box of the shots' images that is no shot."""
    kept = {(shot["image"], shot["label"], *shot["box"][2:]) for shot in shots}
    count = 0
    for image in sorted({shot["image"] for shot in shots}):
        path = (root / "VOC2007/Annotations" / image).with_suffix(".xml")
        tree = ElementTree.parse(path)
        for node in tree.findall("object"):
            label, corners = node.findtext("name"), [node.find(f"bndbox/{t}") for t in CORNER_TAGS]
            key = (image, label, *(float(corner.text) for corner in corners[2:]))
            if label not in NOVEL_SHAPES.split(",") or key in kept:
                continue
            count += 1
            if count % 2:
                tree.getroot().remove(node)
            for corner, value in zip(corners, (1, 1, 40 + count, 40), strict=True):
                corner.text = str(value)
        tree.write(path)
    return count


@pytest.mark.parametrize("recipe", ["novel", "tfa", "defrcn", "replay"])
def test_other_novel_boxes_leave_the_last_checkpoint_identical(fsdet, scenes, tmp_path, recipe):
    build_arguments = build_dinov2_arguments if recipe == "replay" else build_train_arguments
    # The validation split is stratified by all labels, so it is left out.
    overrides = [f"recipe={recipe}", "validation=none", "base.steps=2", "finetune.steps=4"]
    overrides += ["shots=1" if recipe in ("tfa", "defrcn") else "shots=3"]
    fsdet(*build_arguments(scenes, tmp_path / "first", *overrides))
    shot_file = read_results(tmp_path / "first")[1] / "shots.json"
    data = shutil.copytree(scenes, tmp_path / "data")
    assert disturb_other_boxes(data, json.loads(shot_file.read_bytes())["shots"]) >= 2
    fsdet(*build_arguments(data, tmp_path / "second", *overrides, f"shot_file={shot_file}"))
    assert_same_weights(tmp_path / "first", tmp_path / "second")
