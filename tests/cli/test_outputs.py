"""No command overwrites a user's file, and a rerun succeeds after any failure."""

import errno
import json
import os
import shutil
import sys

import pytest
from PIL import Image

from fsdet import Detector
from fsdet.data.formats.dataset import read_dataset
from fsdet.modeling.serialization import save_model
from fsdet.utils.io import compute_file_digest
from fsdet.utils.outputs import Manifest, list_files
from helpers import (
    SQUARES,
    build_tiny_model,
    create_noise_image,
    format_annotation_xml,
    format_object_xml,
    read_results,
    use_tiny_start_model,
    write_squares,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(path, build_tiny_model(SQUARES), {})
    return path


def write_images(directory, *names):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        create_noise_image(seed).save(directory / name, "JPEG")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in list_files(directory)}


def list_detected_images(directory):
    return {entry["image"] for entry in json.loads((directory / "detections.json").read_bytes())}


def inject_write_error(monkeypatch, directory, pattern, error):
    def fsync(_):
        if any(directory.rglob(pattern)):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)


def test_missing_or_unreadable_input_leaves_outputs_unchanged(fsdet, model, tmp_path):
    images = write_images(tmp_path / "images", "a.jpg")
    output_directory = tmp_path / "out"
    fsdet("predict", model, images, "--out", output_directory)
    before = read_files(output_directory)
    assert (
        "does not exist"
        in fsdet("predict", model, tmp_path / "imags", "--out", output_directory, code=1).err
    )
    (images / "a.jpg").write_bytes(b"truncated")
    fsdet("predict", model, images, "--out", output_directory, code=1)
    assert read_files(output_directory) == before


def test_different_inputs_replace_output_only_with_overwrite(fsdet, model, tmp_path):
    first, second = (write_images(tmp_path / name, f"{name}.jpg") for name in "ab")
    output_directory = tmp_path / "out"
    for _ in range(2):
        fsdet("predict", model, first, "--out", output_directory)
    assert "--overwrite" in fsdet("predict", model, second, "--out", output_directory, code=1).err
    assert list_detected_images(output_directory) == {"a.jpg"}
    write_images(output_directory / "drawn", "user.jpg")
    fsdet("predict", model, second, "--out", output_directory, "--overwrite")
    assert list_detected_images(output_directory) == {"b.jpg"}
    assert sorted(os.listdir(output_directory / "drawn")) == ["b.jpg", "user.jpg"]


def test_overwrite_removes_stale_labels_and_keeps_edited_labels(fsdet, model, tmp_path):
    first = write_images(tmp_path / "1", "a.jpg", "b.jpg")
    second = write_images(tmp_path / "2", "c.jpg")
    output_directory = tmp_path / "out"
    fsdet("predict", model, first, "--out", output_directory, "--labels", "yolo")
    (output_directory / "yolo/b.txt").write_text("corrected")
    fsdet("predict", model, second, "--out", output_directory, "--labels", "yolo", "--overwrite")
    fsdet("predict", model, second, "--out", output_directory)
    assert sorted(os.listdir(output_directory / "yolo")) == ["b.txt", "c.txt", "classes.txt"]


@pytest.mark.parametrize(
    ("arguments", "file_name"),
    [
        (["export", "MODEL", "--to", "detectron2", "--out"], "config.yaml"),
        (["export", "MODEL", "--to", "fsdet", "--out"], "model.safetensors"),
        (["check", "DATA", "--draw"], "0.labels.jpg"),
    ],
)
def test_other_commands_replace_file_only_with_overwrite(
    fsdet, model, tmp_path, arguments, file_name
):
    inputs = {"MODEL": model, "DATA": write_squares(tmp_path / "data", count=1)}
    arguments = [inputs.get(argument, argument) for argument in arguments]
    output_directory = tmp_path / "out"
    fsdet(*arguments, output_directory)
    (output_directory / file_name).write_text("edited")
    before = read_files(output_directory)
    assert "--overwrite" in fsdet(*arguments, output_directory, code=1).err
    assert read_files(output_directory) == before
    fsdet(*arguments, output_directory, "--overwrite")
    assert (output_directory / file_name).read_bytes() != b"edited"


def test_export_strips_directories_from_legacy_model(fsdet, tmp_path):
    config = {"data": {"root": "/home/me/voc"}, "model": {"pretrained": "timm/resnet18"}}
    save_model(
        tmp_path / "model.safetensors", build_tiny_model(SQUARES), {"protocol": {"config": config}}
    )
    fsdet("export", tmp_path, "--to", "fsdet", "--out", tmp_path / "out")
    content = (tmp_path / "out/model.safetensors").read_bytes()
    assert b"/home/me" not in content and b"timm/resnet18" in content


def test_edited_output_and_run_detections_are_not_overwritten(fsdet, model, finished, tmp_path):
    images = write_images(tmp_path / "images", "a.jpg")
    edited = tmp_path / "edited"
    fsdet("predict", model, images, "--out", edited)
    (edited / "detections.json").write_text("[]")
    for output_directory in (edited, shutil.copytree(read_results(finished)[1], tmp_path / "run")):
        before = read_files(output_directory)
        assert (
            "detections.json exists"
            in fsdet("predict", model, images, "--out", output_directory, code=1).err
        )
        assert read_files(output_directory) == before


def test_publish_hashes_only_files_that_it_writes_or_replaces(tmp_path, monkeypatch):
    def publish(command, *names):
        manifest = Manifest(tmp_path, command)
        manifest.check_targets([tmp_path / name for name in names], overwrite=False)
        with manifest.publish() as staging:
            for name in names:
                (staging / name).write_text(name)

    def record_and_hash(path):
        hashed_names.add(path.name)
        return compute_file_digest(path)

    publish("other", "unrelated")
    publish("same", "replaced", "stale", "edited")
    (tmp_path / "edited").write_text("by the user")
    hashed_names = set()
    monkeypatch.setattr("fsdet.utils.outputs.compute_file_digest", record_and_hash)
    publish("same", "replaced")
    assert hashed_names == {"replaced", "stale", "edited"}
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"unrelated", "replaced", "edited"}


def test_drawing_never_overwrites_input_image(fsdet, model, tmp_path):
    before = read_files(write_images(tmp_path, "a.jpg", "drawn/a.jpg"))
    message = fsdet("predict", model, tmp_path, "--out", tmp_path, "--overwrite", code=1).err
    assert "would be drawn over" in message and read_files(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_colliding_file_names_get_separate_outputs(fsdet, model, tmp_path):
    names = ["a.png", "a.png.jpg", "left/1.jpg", "right/1.jpg", "é" * 125 + ".png"]
    names += [os.fsdecode(b"caf\xe9.jpg")]
    images = write_images(tmp_path / "images", *names)
    fsdet("predict", model, images, "--out", tmp_path / "out", "--labels", "coco")
    assert list_detected_images(tmp_path / "out") == set(names)
    assert len(list_files(tmp_path / "out/drawn")) == len(names)
    predictions = Detector.load(model).predict_all(images / "left", images / "right")
    assert list(predictions) == ["left/1.jpg", "right/1.jpg"]


def test_evaluate_distinguishes_images_with_same_name(fsdet, tmp_path):
    for name in ("left", "right"):
        write_squares(tmp_path / "data" / name, SQUARES[:: 1 if name == "left" else -1], count=1)
    entries = [
        {"image": f"{sample.path.parent.name}/0.png", "label": label, "score": 1, "box": box}
        for sample in read_dataset(tmp_path / "data").samples
        for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)
    ]
    (tmp_path / "detections.json").write_text(json.dumps(entries))
    output = fsdet("evaluate", tmp_path / "data", tmp_path / "detections.json", "--json")
    assert len(entries) == 4 and json.loads(output.out)["AP50"] == pytest.approx(100)


def test_image_over_tile_limit_does_not_stop_other_predictions(fsdet, model, tmp_path):
    images = write_images(tmp_path / "images", "small.jpg")
    Image.new("RGB", (4000, 4000)).save(images / "large.jpg")
    message = fsdet("predict", model, images, "--out", tmp_path / "out", "--tile", 32, code=1).err
    assert "large.jpg: 4000 × 4000" in message
    assert list_detected_images(tmp_path / "out") == {"small.jpg"}


@pytest.mark.parametrize(
    ("error", "code"), [(OSError(errno.ENOSPC, "No space"), 1), (KeyboardInterrupt(), 130)]
)
def test_interrupted_prediction_leaves_no_files(fsdet, model, tmp_path, monkeypatch, error, code):
    images = write_images(tmp_path / "images", "a.jpg", "b.jpg")
    output_directory = tmp_path / "out"
    with monkeypatch.context() as patch:
        inject_write_error(patch, output_directory, ".b.txt.*", error)
        fsdet("predict", model, images, "--out", output_directory, "--labels", "yolo", code=code)
    assert not os.listdir(output_directory)
    fsdet("predict", model, images, "--out", output_directory, "--labels", "yolo")


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_predicted_labels_are_excluded_from_dataset(fsdet, model, tmp_path, label_format):
    write_squares(tmp_path / "labeled", count=2)
    images = write_images(tmp_path / "new", "a.jpg")
    fsdet("predict", model, images, "--out", tmp_path, "--labels", label_format, "--threshold", 0)
    assert sum(len(sample.labels) for sample in read_dataset(tmp_path).samples) == 4


def test_fit_checks_output_first_and_reruns_after_full_disk(fsdet, tmp_path, monkeypatch):
    use_tiny_start_model(monkeypatch, 2)
    data = write_squares(tmp_path / "data", count=3)
    output_directory = tmp_path / "model"
    output = fsdet("fit", data, "--out", data / "0.png" / "model", code=1)
    assert "cannot be written to" in output.err and "Training on" not in output.out
    with monkeypatch.context() as patch:
        inject_write_error(
            patch, output_directory, ".report.html.*", OSError(errno.ENOSPC, "No space")
        )
        assert "disk is full" in fsdet("fit", data, "--out", output_directory, code=1).err
    assert not os.listdir(output_directory)
    fsdet("fit", data, "--out", output_directory)
    assert "--overwrite" in fsdet("fit", data, "--out", output_directory, code=1).err


def test_shots_replaces_different_file_only_with_overwrite(fsdet, scenes, tmp_path):
    path = tmp_path / "notes.json"
    path.write_text("user content")
    arguments = ["shots", scenes, "--shots", 1, "--out", path, "novel_classes=red_disc"]
    fsdet(*arguments, code=1)
    assert read_files(tmp_path) == {path: b"user content"}
    fsdet(*arguments, "--overwrite")
    fsdet(*arguments)
    assert json.loads(path.read_bytes())["format"] == "fsdet.shots"


def test_outputs_contain_no_directory_or_image_comment(fsdet, model, finished, tmp_path):
    private_name = os.fsencode(finished.parent.name)  # also an ancestor of the data set
    assert not [path for path, content in read_files(finished).items() if private_name in content]
    create_noise_image().save(tmp_path / "a.jpg", comment=b"my address")
    fsdet("predict", model, tmp_path / "a.jpg", "--out", tmp_path / "out")
    assert b"my address" not in (tmp_path / "out/drawn/a.jpg").read_bytes()


@pytest.mark.parametrize("size", [(3000, 6), (2, 3000)])
def test_report_handles_extreme_aspect_ratio(fsdet, tmp_path, monkeypatch, size):
    use_tiny_start_model(monkeypatch, 2)
    data = write_squares(tmp_path / "data", count=3)
    create_noise_image(9, size).save(data / "thin.png")
    box = (1, 1, *(min(side, 400) for side in size))
    (data / "thin.xml").write_text(
        format_annotation_xml(format_object_xml("café", box), size=size), "utf-8"
    )
    fsdet("fit", data, "--out", tmp_path / "model")
    assert list(tmp_path.glob(f"model/thumbnails/{size[0]}x{size[1]}-*"))


def test_fit_reports_pretrained_classes(fsdet, tmp_path, monkeypatch):
    use_tiny_start_model(monkeypatch, 2)
    data = write_squares(tmp_path / "data", count=3)
    for path in data.glob("*.xml"):
        path.write_text(path.read_text("utf-8").replace("café", "Potted plant"), "utf-8")
    output = fsdet("fit", data, "--out", tmp_path / "model").out
    for text in (output, (tmp_path / "model/report.html").read_text("utf-8")):
        assert "VOC's boxes of Potted plant," in text.replace("&#39;", "'")
    summary = json.loads((tmp_path / "model/fit.json").read_bytes())
    assert summary["pretrained_classes"] == ["Potted plant"]
