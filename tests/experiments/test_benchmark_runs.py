import json
import re
import shutil

import pytest
import torch

from benchmark_helpers import (
    TINY_RESNET,
    TINY_VIT,
    build_benchmark_arguments,
    write_coco,
    write_target_set,
)
from fsdet import Detector
from fsdet.detectors.dinov2 import adaptation, shipped_head
from fsdet.detectors.faster_rcnn import recipes
from fsdet.modeling.serialization import save_model
from helpers import (
    REFINED,
    build_tiny_dinov2,
    build_tiny_model,
    build_train_arguments,
    read_results,
)


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    root = tmp_path_factory.mktemp("coco")
    write_coco(root, "defrcn")
    return root


@pytest.fixture
def target_root(tmp_path, monkeypatch):
    model = build_tiny_dinov2(["old"], head_dilations=[1, 2, 4, 8, 1], **REFINED)
    monkeypatch.setattr(shipped_head, "load_shipped_model", lambda _: model)
    monkeypatch.setattr(adaptation, "MAX_IMAGES_PER_SAMPLE", 2)
    write_target_set(tmp_path / "data" / "A", "cdfsod")
    return tmp_path / "data"


def test_tfa_on_coco_starts_from_its_novel_stage(fsdet, coco, tmp_path, monkeypatch):
    heads, copy_class_weights = [], recipes.copy_class_weights

    def record_heads(source, target):
        copy_class_weights(source, target)
        index = target.classes.index(source.classes[0])
        assert torch.equal(target.bbox_pred.weight[4 * index :], source.bbox_pred.weight)
        cosines = torch.cosine_similarity(target.cls_score.weight[index:], source.cls_score.weight)
        assert (cosines[:-1] > 0.999).all()
        heads.append(source)

    monkeypatch.setattr(recipes, "copy_class_weights", record_heads)
    fsdet(*build_benchmark_arguments("coco_2shot", coco, tmp_path, *TINY_RESNET, "recipe=tfa"))
    (head,) = heads
    assert len(head.classes) == 20 and not head.cosine.any() and head.cls_score.bias.any()
    results, _ = read_results(tmp_path)
    assert results["protocol"]["shot_source"] == "published"
    assert results["protocol"]["labelled_boxes_seen"] == 44
    assert all(results["last"][key] is not None for key in ("nAP", "nAP75", "bAP", "AP"))


def test_dinov2_on_coco_pseudo_labels_images_that_have_areas(fsdet, coco, tmp_path):
    overrides = ["model=dinov2_small", *TINY_VIT, "finetune.mining_steps=2", "validation=none"]
    printed = fsdet(*build_benchmark_arguments("coco_2shot", coco, tmp_path, *overrides))
    assert re.search(r"The model labelled [1-9]\d* novel objects", printed.err)


def test_target_run_has_only_the_sets_classes(fsdet, target_root, tmp_path):
    output = tmp_path / "output"
    (target_root / "fsdet_note.txt").write_text("made up\n")
    # A test image that repeats a support image is not scored.
    shutil.copy(target_root / "A/train/train_0.jpg", target_root / "A/test/test_1.jpg")
    fsdet(*build_benchmark_arguments("cdfsod", target_root, output, *TINY_VIT, "dataset=A"))
    results, directory = read_results(output)
    protocol = results["protocol"]
    assert Detector.load(directory).classes == ("crazing", "dog")
    assert (protocol["recipe"], protocol["labelled_boxes_seen"]) == ("adapt", 4)
    assert (protocol["seen_classes"], protocol["data_note"]) == (["dog"], "made up")
    assert protocol["unscored_support_copies"] == ["test_1.jpg"]
    assert results["last"]["nAP"] == results["last"]["AP"] and results["last"]["bAP"] is None


def test_target_run_starts_from_any_base_model(fsdet, target_root, tmp_path):
    weights, output = tmp_path / "base.safetensors", tmp_path / "output"
    overrides = ["model=r18_c4", *TINY_RESNET, "model.anchor_sizes=[32,64]", "model.pooled_size=7"]
    arguments = build_benchmark_arguments("cdfsod", target_root, output, *overrides, "dataset=A")
    assert "Set base.weights" in fsdet(*arguments, code=1).err
    save_model(weights, build_tiny_model(["crazing", "cat"]), {})
    fsdet(*arguments, f"base.weights={weights}")
    results, directory = read_results(output)
    assert Detector.load(directory).classes == ("crazing", "dog")
    assert results["protocol"]["seen_classes"] == ["crazing"]


def test_sweep_covers_all_sets_and_never_opens_their_test_splits(fsdet, target_root, tmp_path):
    write_target_set(target_root / "B", "cdfsod", ("fish",), seed=100)
    for name in "AB":
        (target_root / name / "annotations/test.json").write_text("damaged")
        shutil.rmtree(target_root / name / "test")
    output, overrides = tmp_path / "output", [*TINY_VIT, "eval_split=validation"]
    fsdet(*build_benchmark_arguments("cdfsod", target_root, output, *overrides, command="sweep"))
    protocols = [json.loads(path.read_text())["protocol"] for path in output.glob("*/results.json")]
    assert sorted(protocol["dataset"] for protocol in protocols) == ["A", "B"]
    support_images = [f"train_{index}.jpg" for index in range(4)]
    assert all(sorted(p["unscored_support_copies"]) == support_images for p in protocols)


def test_validation_split_of_voc_needs_no_test_file(fsdet, scenes, finished, tmp_path):
    root, output = tmp_path / "data", tmp_path / "output"
    shutil.copytree(scenes, root)
    shutil.copytree(finished / "base", output / "base")
    for stem in (root / "VOC2007/ImageSets/Main/test.txt").read_text().split():
        (root / f"VOC2007/Annotations/{stem}.xml").write_text("<damaged")
        (root / f"VOC2007/JPEGImages/{stem}.jpg").write_text("damaged")
    printed = fsdet(*build_train_arguments(root, output, "eval_split=validation"))
    assert "on 10 validation images" in printed.out
    assert len(list((output / "base").iterdir())) == 1  # that of the run on the test split
    results, _ = read_results(output)
    validation_score = results["validation_AP50"][str(results["last"]["step"])]
    assert results["last"]["AP50"] == pytest.approx(validation_score)


def test_max_dets_raises_the_models_limit(fsdet, target_root, tmp_path):
    overrides = [*TINY_VIT, "dataset=A", "model.max_detections=1", "max_dets=500"]
    fsdet(*build_benchmark_arguments("cdfsod", target_root, tmp_path / "output", *overrides))
    _, directory = read_results(tmp_path / "output")
    assert len(json.loads((directory / "detections.json").read_text())) > 4
