"""`dinov2_sam2` through the CLI, with a tiny backbone and a tiny SAM 2 of seeded weights."""

import json
import re

import pytest

from fsdet import Detector
from fsdet.cli.main import main
from fsdet.config.loader import load_config
from fsdet.data.formats.dataset import read_dataset
from fsdet.engine.updater import Updater
from fsdet.modeling.segmenter import Segmenter
from fsdet.utils.errors import UserError
from helpers import (
    assert_same_weights,
    build_dinov2_arguments,
    copy_with_wrong_novel_boxes,
    read_results,
)

pytestmark = pytest.mark.transformers


@pytest.fixture(scope="module")
def build_arguments(scenes, tiny_sam2):
    def build(output, *overrides, data=scenes):
        quick = ["finetune.mined_boxes=2", "finetune.mining_steps=2", "model.score_threshold=0.01"]
        overrides = [f"finetune.segmenter={tiny_sam2}", *quick, *overrides]
        return build_dinov2_arguments(data, output, *overrides, config="dinov2_sam2")

    return build


@pytest.fixture(scope="module")
def run(build_arguments, tmp_path_factory):
    output = tmp_path_factory.mktemp("self_training")
    assert main(build_arguments(output)) == 0
    return output


def test_only_the_sam2_track_uses_masks_or_images_without_base_objects():
    plain, with_masks = (load_config(name).finetune for name in ("dinov2", "dinov2_sam2"))
    assert not plain.segmenter_weights and not plain.uses_unlabeled_images
    assert with_masks.segmenter_weights and with_masks.uses_unlabeled_images


def test_results_name_the_track_and_no_directory(run, tiny_sam2):
    results, directory = read_results(run)
    assert results["protocol"]["config"]["finetune"]["segmenter"].startswith("sha256:")
    page = (directory / "report.html").read_text("utf-8")
    assert "; the model pseudo-labels novel objects in training images; SAM 2" in page
    assert str(tiny_sam2) not in json.dumps(results) + page


def test_no_novel_label_is_read_and_embeddings_are_cached(
    fsdet, build_arguments, run, scenes, tmp_path, monkeypatch
):
    data = copy_with_wrong_novel_boxes(scenes, run, tmp_path / "data")
    monkeypatch.delattr(Segmenter, "embed_image")
    captured = fsdet(*build_arguments(tmp_path / "out", f"cache_dir={run / 'cache'}", data=data))
    first, second = map(int, re.findall(r"labelled (\d+) novel objects", captured.err))
    assert 0 < first <= 5 * 1 and 0 < second <= 5 * 2
    assert_same_weights(run, tmp_path / "out")


def test_every_round_resumes_to_identical_weights(
    fsdet, build_arguments, run, tmp_path, monkeypatch
):
    def save_and_stop(self, checkpointer, step, save=Updater.save):
        save(self, checkpointer, step)
        if self.stage.name:
            raise UserError("stopped")

    monkeypatch.setattr(Updater, "save", save_and_stop)
    for code in (1, 1, 0):
        fsdet(*build_arguments(tmp_path, f"cache_dir={run / 'cache'}"), code=code)
    assert_same_weights(run, tmp_path)


def test_saved_model_reproduces_test_detections(run, scenes):
    directory = read_results(run)[1]
    stored_detections = json.loads((directory / "detections.json").read_bytes())
    sample = read_dataset(scenes, "test").samples[0]
    expected = next(entry for entry in stored_detections if entry["image"] == sample.name)
    detections = Detector.load(directory, "cpu", "fp32").predict(sample.path)
    assert detections.labels[0] == expected["label"]
    assert detections.boxes[0].tolist() == pytest.approx(expected["box"], abs=0.02)


def test_bad_segmenter_fails_before_the_base_stage(fsdet, build_arguments, tmp_path):
    (tmp_path / "empty").mkdir()
    arguments = build_arguments(tmp_path / "out", f"finetune.segmenter={tmp_path / 'empty'}")
    assert "empty" in fsdet(*arguments, code=1).err
    assert not list(tmp_path.glob("out/base/*"))
