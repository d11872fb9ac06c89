"""Tests that need an accurate model. The demo is the only one that is trained to convergence."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import fsdet as package
from fsdet.cli.main import main
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.evaluation.metrics import evaluate_detections
from helpers import make_sample, read_results


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    assert main(["demo", "--out", str(directory), "device=cpu"]) == 0
    return directory


def test_demo_learns_novel_classes_and_preserves_base_classes(demo):
    results, directory = read_results(demo)
    for key in ("selected", "last"):
        assert results[key]["nAP50"] >= 50
        assert results[key]["bAP50"] >= max(results["base_model"]["bAP50"] - 2, 80)
    assert len(list(directory.glob("pictures/*.jpg"))) == 12


def test_predict_and_evaluate_reproduce_run_ap(fsdet, demo, tmp_path):
    results, directory = read_results(demo)
    images = sorted(demo.glob("scenes/JPEGImages/*.jpg"))[1500:]
    fsdet("predict", directory / results["selected"]["model"], *images, "--out", tmp_path)
    for output_directory in (directory, tmp_path):
        output = fsdet("evaluate", demo / "scenes", output_directory / "detections.json", "--json")
        assert json.loads(output.out)["AP50"] == pytest.approx(results["selected"]["AP50"], abs=0.1)


def test_two_ranks_match_single_process_ap(fsdet, demo, tmp_path):
    (base,) = demo.glob("base/*/model.safetensors")
    arguments = ["train", "--config-file", "demo", f"data.root={demo / 'scenes'}", "device=cpu"]
    arguments += [
        f"base.weights={base}",
        "precision=fp32",
        "finetune.steps=50",
        "finetune.cache_views=2",
    ]
    fsdet(*arguments, f"output_dir={tmp_path / 'one'}")
    fsdet(*arguments, f"output_dir={tmp_path / 'two'}", "--num-gpus", 2)
    one_rank, two_ranks = (read_results(tmp_path / name)[0]["last"] for name in ("one", "two"))
    assert one_rank["nAP50"] > 10
    assert (two_ranks["nAP50"], two_ranks["bAP50"]) == pytest.approx(
        (one_rank["nAP50"], one_rank["bAP50"]), abs=0.01
    )


def test_exif_rotated_file_pil_image_and_array_give_same_boxes(demo, tmp_path):
    detector = package.Detector.load(read_results(demo)[1], precision="fp32")
    with Image.open(demo / "scenes/JPEGImages/001500.jpg") as image:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
        inputs = (image, np.asarray(image), tmp_path / "rotated.png")
        first, *others = (detector.predict(source, threshold=0.5) for source in inputs)
    assert len(first) and first.scores.min() >= 0.5
    for detections in others:
        assert np.array_equal(detections.boxes, first.boxes)
        assert detections.labels == first.labels


def test_unreadable_image_does_not_stop_other_predictions(fsdet, demo, tmp_path):
    (tmp_path / "bad.jpg").write_text("not an image")
    readable_path = demo / "scenes/JPEGImages/001500.jpg"
    output = fsdet(
        "predict", read_results(demo)[1], tmp_path, readable_path, "--out", tmp_path, code=1
    )
    assert "bad.jpg" in output.err and (tmp_path / "drawn/001500.jpg").exists()
    assert json.loads((tmp_path / "detections.json").read_text())[0]["image"] == "001500.jpg"


@pytest.mark.parametrize(("label_format", "label_path"), [("coco", "coco.json"), ("yolo", "yolo")])
def test_predicted_labels_round_trip_and_are_not_overwritten(
    fsdet, demo, tmp_path, label_format, label_path
):
    for path in sorted(demo.glob("scenes/JPEGImages/*.jpg"))[1500:1503]:
        shutil.copy(path, tmp_path)
    out = tmp_path / "predictions"
    arguments = ["predict", read_results(demo)[1], tmp_path, "--out", out, "--threshold", 0.5]
    fsdet(*arguments, "--labels", label_format)
    assert "would be replaced" in fsdet(*arguments, "--labels", label_format, code=1).err
    assert "holds no labels" in fsdet("check", tmp_path, code=1).err

    shutil.move(out / label_path, tmp_path)
    entries = json.loads((out / "detections.json").read_bytes())
    samples = read_dataset(tmp_path).samples
    assert len(entries) > 2
    assert [(sample.name, label) for sample in samples for label in sample.labels] == [
        (entry["image"], entry["label"]) for entry in entries
    ]
    boxes = np.concatenate([sample.boxes for sample in samples])
    assert boxes == pytest.approx(np.array([entry["box"] for entry in entries]), abs=0.01)


def test_best_score_is_logged_when_no_detection_passes_threshold(fsdet, demo, tmp_path):
    model = read_results(demo)[1]
    image = demo / "scenes/JPEGImages/001500.jpg"
    best_score = package.Detector.load(model).predict(image).scores[0]
    output = fsdet("predict", model, image, "--out", tmp_path, "--threshold", 1)
    assert f"best score there is {best_score:.3f}" in output.err


def test_tiling_detects_objects_lost_by_downscaling(demo):
    detector = package.Detector.load(read_results(demo)[1])
    samples = read_dataset(demo / "scenes", "test").samples[:12]
    width, height = samples[0].width, samples[0].height
    mosaic = Image.new("RGB", (4 * width, 3 * height))
    boxes, labels = [], []
    for index, sample in enumerate(samples):
        offset = (index % 4 * width, index // 4 * height)
        mosaic.paste(read_image(sample.path), offset)
        boxes += (sample.boxes + offset * 2).tolist()
        labels += sample.labels
    mosaic_sample = make_sample("mosaic", labels, boxes)
    classes = sorted({*labels})
    per_image_ap = evaluate_detections(
        samples, [detector.predict(sample.path) for sample in samples], classes
    ).compute_mean()
    untiled_ap, tiled_ap = (
        evaluate_detections(
            [mosaic_sample], [detector.predict(mosaic, tile=tile)], classes
        ).compute_mean()
        for tile in (None, height)
    )
    assert untiled_ap < 20 and tiled_ap > max(per_image_ap - 10, 60)


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8)])
def test_array_with_invalid_dtype_or_shape_is_rejected(demo, array):
    with pytest.raises(package.UserError, match="uint8"):
        package.Detector.load(read_results(demo)[1]).predict(array)
