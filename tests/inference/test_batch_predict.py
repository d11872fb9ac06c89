"""What `fsdet predict` writes for videos, and for correction in a labelling tool."""

import json
import zipfile

import numpy as np
import pytest
from pycocotools.coco import COCO

from fsdet import Detector
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.video_io import iterate_frames, read_frame_rate
from fsdet.inference.uncertainty import compute_uncertainty
from fsdet.modeling.interfaces import Usage
from fsdet.modeling.serialization import save_model
from helpers import SQUARES, build_tiny_dinov2, create_noise_image, make_detections, write_squares
from video_helpers import create_indexed_frames, write_video

IMAGE_NAMES = ["a.jpg", "day/图 #1%.png", "night/图 #1%.png", "scan.tif"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    detector = build_tiny_dinov2(SQUARES, proposed_boxes=3, max_detections=3, score_threshold=0.001)
    detector.usage = dict.fromkeys(SQUARES, Usage(0.001))
    save_model(path, detector, {})
    return path


@pytest.fixture
def images(tmp_path):
    for seed, name in enumerate(IMAGE_NAMES):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        create_noise_image(seed, (200, 160)).save(tmp_path / "images" / name)
    return tmp_path / "images"


def read_detections(directory):
    return json.loads((directory / "detections.json").read_bytes())


def list_boxes(samples):
    return sorted(box for sample in samples for box in sample.boxes.tolist())


def test_video_gives_detections_per_frame_and_drawn_video(fsdet, model, tmp_path):
    data = write_squares(tmp_path / "data", count=1)
    clip = write_video(data / "0.avi", create_indexed_frames(5, step=50))
    (data / "broken.mp4").write_bytes(b"no video")
    assert "broken.mp4" in fsdet("predict", model, data, "--out", tmp_path / "out", code=1).err
    entries = [entry for entry in read_detections(tmp_path / "out") if entry["image"] == "0.avi"]
    per_frame = list(Detector.load(model).predict_video(clip))
    expected = [(index, d.score) for index, frame in enumerate(per_frame) for d in frame]
    assert [(entry["frame"], entry["score"]) for entry in entries] == expected
    assert {entry["frame"] for entry in entries} == set(range(5))
    drawing = tmp_path / "out/drawn/0.avi.mp4"
    reds = [np.median(np.asarray(frame)[..., 0]) for frame in iterate_frames(drawing)]
    assert reds == pytest.approx(range(0, 250, 50), abs=12)
    assert read_frame_rate(drawing) == read_frame_rate(clip)
    fsdet("evaluate", data, tmp_path / "out/detections.json")


@pytest.mark.parametrize("options", [[], ["coco"], ["yolo"], ["cvat"], ["label-studio"]])
def test_labels_open_as_a_dataset(fsdet, model, images, tmp_path, options):
    directory = tmp_path / "out"
    fsdet("predict", model, images, "--out", directory, "--no-draw", "--labels", *options)
    assert not (directory / "drawn").exists()
    assert json.loads(fsdet("check", directory, "--json").out)["problems"] == []
    samples = read_dataset(directory).samples
    expected = sorted(entry["box"] for entry in read_detections(directory))
    assert len(samples) == len(IMAGE_NAMES) and expected
    assert np.sort(list_boxes(samples), None) == pytest.approx(np.sort(expected, None), abs=0.01)
    assert sorted((directory / "review.txt").read_text("utf-8").splitlines()) == IMAGE_NAMES


def test_label_studio_export_replaces_predicted_labels(fsdet, model, images, tmp_path):
    directory = tmp_path / "out"
    fsdet("predict", model, images, "--out", directory, "--labels")
    predicted = list_boxes(read_dataset(directory).samples)
    tasks = json.loads((directory / "label_studio.json").read_bytes())
    for task in tasks:
        task["annotations"] = [{"result": task["predictions"][0]["result"][:1]}]
    (directory / "export.json").write_text(json.dumps(tasks))
    corrected = list_boxes(read_dataset(directory).samples)
    assert len(corrected) == len(IMAGE_NAMES) < len(predicted)
    assert np.abs(np.array(corrected)[:, None] - predicted).max(axis=2).min(axis=1).max() < 0.01


def test_cvat_archive_holds_coco_labels_and_their_images(fsdet, model, images, tmp_path):
    fsdet("predict", model, images, "--out", tmp_path / "out", "--labels", "cvat")
    zipfile.ZipFile(tmp_path / "out/cvat.zip").extractall(tmp_path / "cvat")
    coco = COCO(tmp_path / "cvat/annotations/instances_default.json")
    paths = [tmp_path / "cvat/images/default" / entry["file_name"] for entry in coco.imgs.values()]
    assert len(paths) == len(IMAGE_NAMES) and all(path.is_file() for path in paths)
    assert len(coco.anns) == len(read_detections(tmp_path / "out"))


def test_copied_images_are_no_inputs_of_a_rerun(fsdet, model, images):
    for directory in (images / "out", images / "out"):
        fsdet("predict", model, images, "--out", directory, "--no-draw", "--labels", "--overwrite")
    assert {entry["image"] for entry in read_detections(directory)} == set(IMAGE_NAMES)


def test_uncertainty_peaks_at_the_threshold():
    values = [
        compute_uncertainty(make_detections(("a", score, [0, 0, 5, 5])), {"a": 0.5})
        for score in (0.1, 0.4, 0.5, 0.6, 0.95)
    ]
    assert values[0] < values[1] < values[2] == 0.5 > values[3] > values[4]


def test_evaluating_a_model_agrees_with_its_detections(fsdet, model, tmp_path):
    data = write_squares(tmp_path / "data", count=2)
    fsdet("predict", model, data, "--out", tmp_path / "all", "--threshold", 0)
    expected = json.loads(fsdet("evaluate", data, tmp_path / "all/detections.json", "--json").out)
    result = json.loads(fsdet("evaluate", data, model, "--json").out)
    errors = result.pop("at_thresholds")
    assert result == expected
    scores = [entry["score"] for entry in read_detections(tmp_path / "all")]
    assert np.sum(errors["confusion_matrix"], axis=0)[:-1].sum() == np.greater(scores, 0.001).sum()
    output = fsdet("evaluate", data, model.parent, "--out", tmp_path / "errors").out
    assert "False alarms per image" in output and "Predicted" in output
    assert len(list((tmp_path / "errors").glob("0? ?.png.jpg"))) == 2
