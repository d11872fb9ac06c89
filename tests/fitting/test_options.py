"""`fit` with negatives, unlabelled images, partial labels and `--quick`, on a tiny backbone."""

import json
import shutil
from xml.etree import ElementTree

import pytest

import fsdet as package
from fsdet.data.formats.dataset import read_dataset
from fsdet.detectors.dinov2.learner import DINOv2Learner
from fsdet.engine.learner import Learner
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.fitting import cross_validation
from helpers import use_tiny_start_model, write_squares


@pytest.fixture(autouse=True)
def tiny_start_model(monkeypatch):
    use_tiny_start_model(monkeypatch, 4)


@pytest.fixture
def training_sets(monkeypatch):
    """The samples of each head that is trained."""
    recorded, train_head = [], Learner.train_head

    def record_samples(learner, samples, title):
        recorded.append(samples)
        return train_head(learner, samples, title)

    monkeypatch.setattr(Learner, "train_head", record_samples)
    return recorded


def test_negatives_train_and_enter_the_estimate(fsdet, training_sets, tmp_path):
    data = write_squares(tmp_path / "data", count=3)
    negatives = write_squares(tmp_path / "other", ["lime"], count=3, seed=20)
    output = fsdet("fit", data, "--negatives", negatives, "--out", tmp_path / "model").out
    assert "of the 3 held-out images without your classes" in output
    assert [[s.labels for s in samples].count(()) for samples in training_sets] == [2, 2, 2, 3]
    shutil.copy(data / "1.png", negatives)
    arguments = ["fit", data, "--negatives", negatives, "--out", tmp_path / "other_model"]
    assert "This negative image has boxes" in fsdet(*arguments, code=1).err


def test_unlabeled_images_train_only_the_final_model(monkeypatch, training_sets, tmp_path):
    monkeypatch.setattr(DINOv2Learner, "min_steps", 40)
    write_squares(tmp_path / "data/train", count=3)
    write_squares(tmp_path / "data/test", count=1, seed=10)
    unlabeled = write_squares(tmp_path / "new", count=3, seed=20)
    shutil.copy(tmp_path / "data/test/10.png", unlabeled)
    detector = package.fit(tmp_path / "data", unlabeled=unlabeled)
    *earlier, final = [{sample.name for sample in samples} for samples in training_sets]
    labeled = {"0.png", "1.png", "2.png"}
    assert set.union(*earlier) == {sample.name for sample in detector.held_out} == labeled
    assert labeled < final <= labeled | {"20.png", "21.png", "22.png"}
    assert detector.summary["model_labelled_images"] == len(final - labeled)


def test_partial_labels_keep_unboxed_objects_detectable(monkeypatch, tmp_path):
    monkeypatch.setattr(DINOv2Learner, "quick_steps", 120)
    data = write_squares(tmp_path / "data", ["café", "café"], count=3)
    samples = read_dataset(data).samples
    for path in data.glob("*.xml"):
        tree = ElementTree.parse(path)
        tree.getroot().remove(tree.find("object"))
        tree.write(path)
    recalls = []
    for partial_labels in (False, True):
        detector = package.fit(data, quick=True, partial_labels=partial_labels)
        detections = detector.predict([sample.path for sample in samples])
        recalls.append(evaluate_detections(samples, detections, ["café"], "voc12").compute_mean())
    assert recalls[0] < recalls[1]


def test_loop_from_one_box_per_class(fsdet, training_sets, tmp_path):
    first = write_squares(tmp_path / "first", count=1)
    output = fsdet("fit", first, "--quick", "--partial-labels", "--out", tmp_path / "draft").out
    assert len(training_sets) == 1 and "A quick fit has no estimate" in output
    images = write_squares(tmp_path / "images", count=3, seed=20)
    review = tmp_path / "review"
    fsdet("predict", tmp_path / "draft", images, "--labels", "--out", review)
    for path in images.glob("*.xml"):  # as a labelling tool exports the corrections
        shutil.copy(path, review)
    fsdet("fit", review, "--from", tmp_path / "draft", "--out", tmp_path / "model")
    summary = json.loads((tmp_path / "model/fit.json").read_bytes())
    assert summary["pictures"] == ["20.png", "21.png", "22.png"]
    assert [metrics["boxes"] for metrics in summary["classes"].values()] == [3, 3]


@pytest.mark.parametrize(
    ("side", "square", "tile", "expected"),
    [
        (112, 40, None, (112, None)),
        (112, 20, None, (168, None)),
        (330, 26, None, (112, 112)),
        (330, 26, 0, (168, None)),
        (330, 120, 150, (112, 150)),
    ],
)
def test_resolution_follows_box_sizes_unless_overruled(tmp_path, side, square, tile, expected):
    data = write_squares(tmp_path, count=1, side=side, square=square)
    summary = package.fit(data, tile=tile, quick=True).summary
    assert (summary["input_size"], summary["tile"]) == expected


@pytest.mark.parametrize(("min_gain", "expected_tile"), [(-101, 186), (101, None)])
def test_held_out_score_decides_open_resolution(monkeypatch, tmp_path, min_gain, expected_tile):
    monkeypatch.setattr(DINOv2Learner, "quick_steps", 2)
    monkeypatch.setattr(cross_validation, "MIN_TILING_GAIN", min_gain)
    data = write_squares(tmp_path, count=2, side=330, square=46)
    assert package.fit(data).summary["tile"] == pytest.approx(expected_tile, abs=3)
