"""The Python API's inputs, thresholds and results, on seeded weights."""

import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import Image

import fsdet
from fsdet.engine.runtime import build_runtime
from fsdet.modeling.interfaces import Usage
from fsdet.structures.masks import Mask
from helpers import build_tiny_dinov2, create_noise_image

CLASSES = ("cat", "dog", "emu")


@pytest.fixture(scope="module")
def detector():
    model = build_tiny_dinov2(CLASSES).eval()
    model.architecture.score_threshold = 0.001
    model.usage = {"emu": Usage(0.9)}
    return fsdet.Detector(model, build_runtime(torch.device("cpu"), "fp32", 112**2, "cpu"))


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def test_every_kind_of_input_gives_same_detections(detector):
    image = create_noise_image()
    content, tensor = encode_image(image, "PNG"), torch.tensor(np.asarray(image)).permute(2, 0, 1)
    sources = [content, bytearray(content), io.BytesIO(content), tensor, tensor / 255]
    sources += [tensor.permute(1, 2, 0), np.asarray(image)]
    expected = detector.predict(image).to_json()
    assert expected["boxes"]
    assert [result.to_json() for result in detector.predict(sources)] == [expected] * len(sources)
    assert [result.to_json() for result in detector.predict(tensor[None])] == [expected]
    assert detector.predict([]) == []


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "TIFF"])
def test_bytes_are_decoded_like_their_file(detector, tmp_path, image_format):
    exif = Image.Exif()
    exif[0x112] = 6
    content = encode_image(create_noise_image(), image_format, exif=exif).removesuffix(b"\xff\xd9")
    (tmp_path / "image").write_bytes(content)
    assert detector.predict(content).to_json() == detector.predict(tmp_path / "image").to_json()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "cannot be decoded"),
        (io.StringIO("text"), "text mode"),
        (torch.full((3, 8, 8), -2.0), r"must be in \[0, 1\]"),
        (torch.full((3, 8, 8), torch.nan), r"must be in \[0, 1\]"),
        (iter([]), "predict_video"),
        ("clip.mp4", "predict_video"),
    ],
)
def test_invalid_input_names_its_cause(detector, source, message):
    with pytest.raises(fsdet.UserError, match=message):
        detector.predict(source)


def test_threshold_mapping_overrides_only_its_classes(detector):
    image = create_noise_image()
    everything = detector.predict(image, 0)
    threshold = float(np.median(everything.select_classes("cat").scores))
    expected = [
        d.score for d in everything if d.score >= {"cat": threshold, "emu": 0.9}.get(d.label, 0.001)
    ]
    assert detector.predict(image, {"cat": threshold}).scores.tolist() == expected
    assert 0 < len(expected) < len(everything)
    with pytest.raises(fsdet.UserError, match="'Cat', but the model has cat, dog, emu"):
        detector.predict(image, {"Cat": 0.5})


def test_predict_reports_no_progress(detector, monkeypatch):
    monkeypatch.setattr("fsdet.utils.progress.Progress", None)
    assert len(detector.predict(create_noise_image(size=(100, 40)), tile=40))


def test_predict_video_reads_frames_lazily(detector):
    requested = []

    def generate_frames():
        while True:
            requested.append(create_noise_image(len(requested)))
            yield np.asarray(requested[-1])

    results = detector.predict_video(generate_frames(), batch_size=2)
    first = next(results)
    assert len(requested) == 2
    assert first.to_json() == detector.predict(requested[0]).to_json()


@given(strategies.lists(strategies.tuples(strategies.sampled_from(CLASSES), strategies.booleans())))
def test_detections_survive_json_and_filter_like_a_list(entries):
    generator = np.random.default_rng(len(entries))
    masks = [
        Mask.from_array(generator.random((3, 4)) < 0.5) if flag else None for _, flag in entries
    ]
    boxes = generator.random((len(entries), 4), np.float32)
    original = fsdet.Detections(boxes, boxes[:, 0], [name for name, _ in entries], masks, CLASSES)
    detections = fsdet.Detections.from_json(json.loads(json.dumps(original.to_json())))
    assert detections.to_json() == original.to_json()
    selected = detections[(detections.class_ids == 1) & (detections.scores > 0.3)]
    expected = [entry for entry in detections if entry.label == "dog" and entry.score > 0.3]
    assert [entry[1:] for entry in selected] == [entry[1:] for entry in expected]
    assert detections[::-1].labels == detections.labels[::-1]


def test_supervision_counts_detections_in_a_zone():
    supervision = pytest.importorskip("supervision")
    boxes = np.array([[0, 0, 4, 4], [20, 20, 30, 30]], np.float32)
    masks = [Mask.from_array(np.eye(40, dtype=bool)), None]
    detections = fsdet.Detections(boxes, np.array([0.9, 0.8]), ["emu", "cat"], masks, CLASSES)
    converted = detections.to_supervision()
    zone = supervision.PolygonZone(np.array([[10, 10], [40, 10], [40, 40], [10, 40]]))
    assert converted[zone.trigger(converted)]["class_name"].tolist() == ["cat"]
    assert (converted.class_id.tolist(), converted.area.tolist()) == ([2, 0], [40, 0])
    assert len(fsdet.Detections().to_supervision()) == 0
