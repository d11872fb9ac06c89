"""`fit` through the CLI and the API. Most tests use a tiny backbone with seeded weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

import fsdet as package
from fsdet.cli.main import main
from fsdet.data.copy_paste import CopyPasteTransform
from fsdet.data.formats.dataset import read_dataset
from fsdet.engine.learner import Learner
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.modeling.serialization import read_stored, save_model
from helpers import (
    COLORS,
    build_tiny_dinov2,
    build_tiny_model,
    format_annotation_xml,
    format_object_xml,
    read_results,
    use_tiny_start_model,
    write_squares,
)
from helpers import SQUARES as CLASSES


@pytest.fixture
def tiny_start_model(monkeypatch):
    use_tiny_start_model(monkeypatch, 4)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    data = write_squares(root / "图 [a=1]", count=9)
    with pytest.MonkeyPatch.context() as patch:
        use_tiny_start_model(patch, 200)
        assert main(["fit", str(data), "--out", str(root / "model"), "--precision", "fp32"]) == 0
    return root / "model"


def read_summary(directory):
    return json.loads((directory / "fit.json").read_text("utf-8"))


def read_weights(directory):
    return read_stored(directory / "model.safetensors", "model").groups["weights"]


def test_fitted_model_detects_new_images_at_stored_thresholds(fsdet, fitted, tmp_path):
    new = write_squares(tmp_path / "new", seed=100)
    fsdet("predict", fitted, new, "--out", tmp_path / "out")
    file = tmp_path / "out/detections.json"
    assert json.loads(fsdet("evaluate", new, file, "--json").out)["AP50"] > 50
    classes = read_summary(fitted)["classes"]
    assert list(classes) == CLASSES
    for detection in json.loads(file.read_text("utf-8")):
        assert detection["score"] >= classes[detection["label"]]["threshold"]
    detector = package.Detector.load(fitted)
    assert len(detector.predict(new / "100.png", 0)) > len(detector.predict(new / "100.png"))


def test_report_counts_misses_as_its_recall_does(fitted):
    summary = read_summary(fitted)
    for name, metrics in summary["classes"].items():
        counts = summary["diagnostics"]["classes"][name]
        assert 100 * (1 - counts["miss"] / counts["objects"]) == pytest.approx(metrics["recall"])
    assert "has seen no negative image" in (fitted / "report.html").read_text("utf-8")


def test_retraining_learns_changed_class_and_leaves_others(monkeypatch, fitted, tmp_path):
    use_tiny_start_model(monkeypatch, 60)
    monkeypatch.setitem(COLORS, "café", "lime")
    package.fit(
        write_squares(tmp_path / "data", ["café"], seed=20), tmp_path / "model", start=fitted
    )
    old, new = package.Detector.load(fitted), package.Detector.load(tmp_path / "model")
    samples = read_dataset(write_squares(tmp_path / "test", seed=100)).samples
    before, after = (model.predict([sample.path for sample in samples], 0) for model in (old, new))
    old_ap, new_ap = (
        evaluate_detections(samples, detections, ["café"]).compute_mean()
        for detections in (before, after)
    )
    assert new.classes == old.classes and new_ap > max(old_ap + 10, 50)
    assert after[0].select_classes("<b>").to_json() == before[0].select_classes("<b>").to_json()


def test_retraining_holds_out_only_unseen_images(tiny_start_model, fitted, tmp_path):
    data = write_squares(write_squares(tmp_path, count=9), ["lime"], count=3, seed=20)
    added = package.fit(data, start=fitted, quick=True)
    assert list(added.summary["classes"]) == ["lime"]
    retrained = package.fit(data, start=fitted, retrain=True)
    assert sorted(sample.name for sample in retrained.held_out) == ["20.png", "21.png", "22.png"]
    assert retrained.classes == added.classes and retrained.model.head.earlier is None


def test_report_escapes_class_names_and_can_be_rebuilt(fsdet, fitted, tmp_path):
    page = (fitted / "report.html").read_text("utf-8")
    assert "&lt;b&gt;" in page and "<b>" not in page and "data:image/jpeg" in page
    assert f"{read_summary(fitted)['AP50']:.1f}" in page
    shutil.copytree(fitted, tmp_path / "moved", ignore=shutil.ignore_patterns("*.html"))
    fsdet("report", tmp_path / "moved")
    assert (tmp_path / "moved/report.html").read_text("utf-8") == page


def test_existing_model_is_not_overwritten(fsdet, fitted, tmp_path):
    assert "exists" in fsdet("fit", write_squares(tmp_path), "--out", fitted, code=1).err


def test_predict_all_reads_directory_and_reports_unreadable_files(fitted, tmp_path):
    directory = write_squares(tmp_path, count=2)
    detector = package.Detector.load(fitted)
    (directory / "broken.jpg").write_bytes(b"no")
    detections = detector.predict_all(directory)
    assert list(detections) == ["0.png", "1.png"]
    assert list(detections.unreadable) == [directory / "broken.jpg"]
    assert (
        detections["1.png"].scores.tolist() == detector.predict(directory / "1.png").scores.tolist()
    )
    with pytest.raises(package.UserError, match="predict_all"):
        detector.predict(directory)


def test_cross_validation_excludes_held_out_images_and_duplicates(
    tiny_start_model, monkeypatch, tmp_path
):
    data = write_squares(tmp_path)
    training_sets = []
    Image.open(data / "0.png").save(data / "duplicate.jpg", quality=95, subsampling=0)
    shutil.copy(data / "0.xml", data / "duplicate.xml")
    train_head = Learner.train_head

    def record_training_set(learner, samples, title):
        training_sets.append({sample.name for sample in samples})
        return train_head(learner, samples, title)

    monkeypatch.setattr(Learner, "train_head", record_training_set)
    detector = package.fit(data)
    *fold_training_sets, final = training_sets
    assert final == {path.name for path in data.iterdir() if path.suffix != ".xml"}
    held_out_names = [sample.name for sample in detector.held_out]
    duplicates = {"0.png", "duplicate.jpg"}
    folds = (held_out_names[:3], held_out_names[3:5], held_out_names[5:])
    for training_names, fold in zip(fold_training_sets, folds, strict=True):
        assert training_names.isdisjoint(fold)
        if duplicates.intersection(fold):
            assert training_names.isdisjoint(duplicates)
    detections = list(detector.held_out.values())
    expected = evaluate_detections(list(detector.held_out), detections, CLASSES).compute_mean()
    assert detector.summary["AP50"] == pytest.approx(expected)


def test_labels_outside_shots_do_not_affect_model(fsdet, tiny_start_model, tmp_path):
    data = write_squares(tmp_path / "data")
    output = fsdet("fit", data, "--shots", 3, "--out", tmp_path / "first").out
    assert "3 images. Boxes: 3 of <b>, 3 of café" in output
    first = read_summary(tmp_path / "first")
    for path in data.glob("*.png"):
        if path.name not in first["pictures"]:
            wrong_objects = [format_object_xml(name, [1, 1, 9, 9]) for name in CLASSES]
            path.with_suffix(".xml").write_text(
                format_annotation_xml(*wrong_objects, size=None), "utf-8"
            )
    package.fit(data, shots=3).save(tmp_path / "second")
    assert read_summary(tmp_path / "second") == first
    expected = read_weights(tmp_path / "first")
    torch.testing.assert_close(read_weights(tmp_path / "second"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("train_directory", ["train", "."])
def test_test_split_is_excluded_and_its_duplicates_are_rejected(
    fsdet, tiny_start_model, tmp_path, train_directory
):
    data = tmp_path / "data"
    write_squares(data / train_directory, count=3)
    write_squares(data / "valid", count=2, seed=50)
    fsdet("fit", data, "--out", data / "model")
    assert read_summary(data / "model")["pictures"] == ["0.png", "1.png", "2.png"]
    assert json.loads(fsdet("check", data, "--json").out)["problems"] == []
    shutil.copy(data / train_directory / "1.png", data / "valid/50.png")
    message = fsdet("fit", data, "--out", tmp_path / "other", code=1).err
    assert "1.png" in message and "50.png" in message


def test_single_image_yields_model_without_estimate(fsdet, tiny_start_model, tmp_path):
    output = fsdet("fit", write_squares(tmp_path / "data", count=1), "--out", tmp_path / "model")
    assert "There is no estimate for <b>, café" in output.out
    assert read_summary(tmp_path / "model")["AP50"] is None
    assert package.Detector.load(tmp_path / "model").classes == tuple(CLASSES)


def test_small_objects_enable_tiled_training_and_prediction(
    tiny_start_model, monkeypatch, tmp_path
):
    data = write_squares(tmp_path, count=2, side=330, square=26)
    color_matches, widths = [], []
    train_head = Learner.train_head

    def inspect_training_set(learner, samples, title):
        for sample in learner.data.list_augmented(samples):
            image = Image.open(sample.path)
            assert max(image.size) == 112
            for name, box in zip(sample.labels, sample.boxes, strict=True):
                color = image.getpixel(((box[:2] + box[2:]) // 2).astype(int).tolist())
                expected = ImageColor.getrgb(COLORS[name])
                color_matches.append(np.allclose(color, expected, atol=80))  # copies are blended
                widths.append(box[2] - box[0])
        return train_head(learner, samples, title)

    monkeypatch.setattr(Learner, "train_head", inspect_training_set)
    package.fit(data, tmp_path / "model")
    assert all(color_matches) and max(widths) > 26
    detector = package.Detector.load(tmp_path / "model")
    stored, explicit, untiled = (
        detector.predict(data / "0.png", 0, tile) for tile in (None, 112, 0)
    )
    assert stored.boxes.tolist() == explicit.boxes.tolist() != untiled.boxes.tolist()


@pytest.mark.parametrize("model_kind", ["dinov2", "c4", "c4 base"])
def test_added_classes_leave_old_detections_unchanged(
    fsdet, tiny_start_model, fitted, finished, tmp_path, model_kind
):
    models = {"dinov2": fitted, "c4": read_results(finished)[1]}
    model = models.get(model_kind) or next(finished.glob("base/*/model.safetensors"))
    old = package.Detector.load(model)
    for name, side in (("lime", 112), ("sun", 330)):
        data = write_squares(tmp_path / name, [name], 2, 0, side, 26)
        output_directory = tmp_path / f"with {name}"
        fsdet("fit", data, "--from", model, "--out", output_directory)
        model = output_directory
    new = package.Detector.load(model)
    assert new.classes == (*old.classes, "lime", "sun")
    image = Image.open(write_squares(tmp_path / "new", count=1, side=330, square=80) / "0.png")
    before = old.predict(image, 0)
    after = new.predict(image, 0)
    assert {"lime", "sun"} <= set(after.labels)
    after = after.select_classes(old.classes)
    assert (after.labels, after.boxes.tolist()) == (before.labels, before.boxes.tolist())
    assert new.get_thresholds(None).items() >= old.get_thresholds(None).items()


@pytest.mark.parametrize("build_model", [build_tiny_model, build_tiny_dinov2])
def test_added_head_has_capacity_for_densest_training_image(
    tiny_start_model, tmp_path, build_model
):
    limits = {"test_proposals" if build_model is build_tiny_model else "proposed_boxes": 4}
    save_model(tmp_path / "model.safetensors", build_model(["old"], max_detections=4, **limits), {})
    data = write_squares(tmp_path / "data", count=1)
    corners = [(x, y, x + 20, y + 20) for x in (5, 40, 80) for y in (5, 40, 80)]
    objects = [format_object_xml("new", box) for box in corners]
    (data / "0.xml").write_text(format_annotation_xml(*objects, size=None))
    package.fit(data, tmp_path / "out", start=tmp_path / "model.safetensors")
    before = package.Detector.load(tmp_path).predict(data / "0.png", 0)
    after = package.Detector.load(tmp_path / "out").predict(data / "0.png", 0)
    assert len(after.select_classes(["new"])) >= len(corners)
    assert after.select_classes(["old"]).boxes.tolist() == before.boxes.tolist()


def test_faster_rcnn_rejects_retraining_and_partial_labels(fsdet, tmp_path):
    save_model(tmp_path / "m.safetensors", build_tiny_model(CLASSES), {})
    arguments = ["fit", write_squares(tmp_path / "data"), "--from", tmp_path / "m.safetensors"]
    arguments += ["--out", tmp_path / "out"]
    assert "only adds classes" in fsdet(*arguments, code=1).err
    assert "needs a DINOv2" in fsdet(*arguments, "--partial-labels", code=1).err


@pytest.mark.parametrize(("name", "expects_flips"), [("Turn_Right", False), ("stop", True)])
def test_left_and_right_classes_disable_flipping(
    tiny_start_model, monkeypatch, tmp_path, name, expects_flips
):
    for label, color in (("turn left", "red"), (name, "blue")):
        monkeypatch.setitem(COLORS, label, color)
    flips = []
    apply_image = CopyPasteTransform.apply_image

    def record_flips(transform, image):
        flips.extend([transform.flipped, *(copy.flipped for copy in transform.copies)])
        return apply_image(transform, image)

    monkeypatch.setattr(CopyPasteTransform, "apply_image", record_flips)
    package.fit(write_squares(tmp_path, ["turn left", name], count=1, square=16))
    assert len(flips) > 7 and any(flips) == expects_flips
