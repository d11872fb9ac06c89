"""The DINOv2 detector through the CLI, on a tiny backbone with seeded weights."""

import json
import re
import shutil

import pytest
import torch

from fsdet import Detector
from fsdet.cli.main import main
from fsdet.config.loader import load_config
from fsdet.data.formats.dataset import read_dataset
from fsdet.detectors.dinov2.loader import PatchLoader
from fsdet.engine.updater import Updater
from fsdet.modeling.backbones.vit import VisionTransformer
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import read_stored
from fsdet.utils.errors import UserError
from helpers import (
    assert_same_weights,
    build_dinov2_arguments,
    build_train_arguments,
    copy_with_wrong_novel_boxes,
    read_last_weights,
    read_results,
)


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    output = tmp_path_factory.mktemp("dinov2")
    assert main(build_dinov2_arguments(scenes, output)) == 0
    return output


def test_detector_learns_base_and_novel_classes(fsdet, scenes, tmp_path):
    overrides = ["base.steps=250", "finetune.steps=60", "shots=5", "checkpoint_every=500"]
    fsdet(*build_dinov2_arguments(scenes, tmp_path, *overrides, "base.learning_rate=0.012"))
    last = read_results(tmp_path)[0]["last"]
    assert last["bAP50"] > 15
    assert last["nAP50"] > 15


def test_backbone_stays_frozen_and_results_report_replay(run):
    results, directory = read_results(run)
    (base_path,) = run.glob("base/*/model.safetensors")
    before = read_stored(base_path, "model").groups["weights"]
    after = read_last_weights(run)
    changed = {name for name in after if not torch.equal(before[name], after[name])}
    assert changed == {name for name, _ in load_model(base_path)[0].head.named_parameters("head")}
    assert results["protocol"]["model_labelled_base_pictures"]
    assert results["protocol"]["replayed_base_pictures"]
    assert results["protocol"]["labelled_boxes_seen"] == 5 * 2
    page = (directory / "report.html").read_text("utf-8")
    assert "fine-tuning replays base images; below 5 shots, the model pseudo-labels" in page


def test_training_uses_no_novel_box_except_shots(fsdet, scenes, tmp_path, monkeypatch):
    trained_boxes = set()
    load_example = PatchLoader._load_example

    def capture_boxes(self, request):
        sample = self.samples[request.sample]
        for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True):
            trained_boxes.add((sample.name, label, tuple(box)))
        return load_example(self, request)

    monkeypatch.setattr(PatchLoader, "_load_example", capture_boxes)
    fsdet(*build_dinov2_arguments(scenes, tmp_path, "finetune.mine_below=0"))
    results, directory = read_results(tmp_path)
    shots = json.loads((directory / "shots.json").read_bytes())["shots"]
    novel_classes = results["protocol"]["novel_classes"]
    novel_boxes = {
        (name, label, box) for name, label, box in trained_boxes if label in novel_classes
    }
    assert novel_boxes == {(shot["image"], shot["label"], tuple(shot["box"])) for shot in shots}


def test_pseudo_labeling_reads_no_novel_label(fsdet, run, scenes, tmp_path):
    results = read_results(run)[0]
    data = copy_with_wrong_novel_boxes(scenes, run, tmp_path / "data")
    captured = fsdet(*build_dinov2_arguments(data, tmp_path / "out"))
    assert re.search(r"labelled [1-9]\d* novel objects", captured.err)
    modified_results = read_results(tmp_path / "out")[0]
    assert modified_results["protocol"]["data_sha256"] != results["protocol"]["data_sha256"]
    assert_same_weights(run, tmp_path / "out")


def test_half_shot_check_uses_pseudo_labels_only_if_its_run_does(fsdet, scenes, tmp_path):
    captured = fsdet(
        *build_dinov2_arguments(scenes, tmp_path, "finetune.mine_below=2", "half_shot_check=true")
    )
    assert "novel objects in" not in captured.err and "Half-shot check" in captured.out
    (path,) = tmp_path.rglob("check.json")
    assert json.loads(path.read_bytes())["uses_pseudo_labels"] is False


def test_saved_model_reproduces_test_detections(run, scenes):
    directory = read_results(run)[1]
    stored_detections = json.loads((directory / "detections.json").read_bytes())
    sample = read_dataset(scenes, "test").samples[0]
    expected = [entry for entry in stored_detections if entry["image"] == sample.name][:5]
    detections = Detector.load(directory, "cpu", "fp32").predict(sample.path)
    assert len(expected) == 5
    assert list(detections.labels[:5]) == [entry["label"] for entry in expected]
    for box, entry in zip(detections.boxes, expected, strict=False):
        assert box.tolist() == pytest.approx(entry["box"], abs=0.02)


def test_full_feature_cache_does_not_change_weights(fsdet, run, scenes, tmp_path):
    captured = fsdet(*build_dinov2_arguments(scenes, tmp_path, "cache_gigabytes=1e-9"))
    assert "far slower" in captured.err
    assert_same_weights(run, tmp_path)


def test_both_stages_and_pseudo_labeling_resume_to_identical_weights(
    fsdet, run, scenes, tmp_path, monkeypatch
):
    def save_and_stop(self, checkpointer, step, save=Updater.save):
        save(self, checkpointer, step)
        if step == 4:
            raise UserError("stopped")

    monkeypatch.setattr(Updater, "save", save_and_stop)
    for code in (1, 1, 1, 0):
        fsdet(*build_dinov2_arguments(scenes, tmp_path), code=code)
    assert_same_weights(run, tmp_path)


def test_two_ranks_match_single_rank_weights(fsdet, scenes, tmp_path):
    # AdamW would magnify the rounding of gradients near 0.
    overrides = ["base.optimizer=sgd", "finetune.optimizer=sgd"]
    fsdet(*build_dinov2_arguments(scenes, tmp_path / "1", *overrides))
    fsdet(*build_dinov2_arguments(scenes, tmp_path / "2", *overrides, "--num-gpus", "2"))
    assert_same_weights(tmp_path / "1", tmp_path / "2", tolerance=1e-3)


def test_sweep_runs_backbone_once_per_uncached_image(fsdet, run, scenes, tmp_path, monkeypatch):
    cache_directory = shutil.copytree(run / "cache", tmp_path / "cache")
    initial_entry_count = len(list(cache_directory.iterdir()))
    forward_count = 0
    forward = VisionTransformer.forward

    def count_forward(*arguments):
        nonlocal forward_count
        forward_count += 1
        return forward(*arguments)

    monkeypatch.setattr(VisionTransformer, "forward", count_forward)
    arguments = build_dinov2_arguments(scenes, tmp_path, "shots=1,2", "base.seed=0,1")
    assert "4 of 4 runs" in fsdet("sweep", *arguments[1:]).out
    assert forward_count == len(list(cache_directory.iterdir())) - initial_entry_count
    for path in tmp_path.rglob("results.json"):
        stored = read_stored(path.with_name("model.safetensors"), "model").groups["weights"]
        assert all(name.startswith("head.") for name in stored)
        assert len(Detector.load(path.parent).classes) == 20


def test_model_group_selects_default_recipe():
    config = load_config("split2_3shot", ["model=dinov2_base"])
    assert (config.recipe, config.fold, config.model.channels) == ("replay", 2, 768)


@pytest.mark.parametrize(
    ("file", "override", "message"),
    [
        ("dinov2", "recipe=tfa", "Use recipe=replay"),
        ("dinov2", "model=r101_c4", "setting of dinov2 models"),
        ("dinov2", "model.test_size=400", "setting of faster_rcnn models"),
        ("dinov2", "model.read_layers=[12,13]", "at or before 12"),
        ("dinov2", "model.grid=21", "even"),
        ("dinov2", "model.refinement=false", "needs the second stage"),
        ("dinov2", "finetune.mining_images=all", "base, training"),
        ("dinov2", "finetune.other_objects=unknown", "one of background"),
        ("split1_5shot", "model.grid=20", "setting of dinov2 models"),
    ],
)
def test_settings_incompatible_with_detector_are_rejected(file, override, message):
    with pytest.raises(UserError, match=message):
        load_config(file, [override])


def test_faster_rcnn_commands_reject_dinov2_model(fsdet, run, scenes, tmp_path):
    (base,) = run.glob("base/*/")
    stderr = fsdet("export", base, "--to", "detectron2", "--out", tmp_path, code=1).err
    assert "is a dinov2 model" in stderr
    stderr = fsdet(*build_train_arguments(scenes, tmp_path, f"base.weights={base}"), code=1).err
    assert "is a dinov2 model" in stderr
