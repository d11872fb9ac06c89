import json

import pytest

from helpers import format_annotation_xml, format_object_xml, write_pair

DETECTION = {"image": "000007.jpg", "label": "cat", "score": 0.9, "box": [10, 5, 13, 8]}


@pytest.fixture
def data(tmp_path):
    """A box so small that an off-by-one error in any coordinate convention prevents the match."""
    write_pair(
        tmp_path / "data", "000007", format_annotation_xml(format_object_xml("cat", (11, 6, 13, 8)))
    )
    return tmp_path / "data"


def test_yolov2_ap_matches_reference(fsdet, unpacked):
    directory = unpacked("yolov2-voc07-detections") / "yolov2_voc07test"
    output = fsdet("evaluate", unpacked("voc-annotations"), directory / "results", "--json")
    actual = json.loads(output.out)["per_class"]
    expected = json.loads((directory / "expected.json").read_text())["per_class"]
    names = [path.stem.rpartition("_")[2] for path in (directory / "results").iterdir()]
    assert len(names) == 19
    for name in names:
        assert actual[name]["AP50"] == pytest.approx(100 * expected[name]["ap"], abs=0.01)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("detections.json", json.dumps([DETECTION])),
        (
            "detections.json",
            "\ufeff" + json.dumps([DETECTION | {"image": "C:\\images\\000007.JPG"}]),
        ),
        ("detections.json", json.dumps([DETECTION | {"frame": 3}])),
        ("coco.json", '[{"image_id": 7, "category_id": 8, "score": 1, "bbox": [10, 5, 3, 3]}]'),
        ("comp4_det_test_cat.txt", "000007 0.9 11 6 13 8\r\n\r\n"),
    ],
)
@pytest.mark.parametrize("has_images", [True, False])
def test_perfect_detections_score_100_in_each_format(fsdet, data, tmp_path, name, text, has_images):
    (tmp_path / name).write_text(text, encoding="utf-8")
    if not has_images:
        (data / "000007.jpg").unlink()
    detections_path = tmp_path if name.endswith(".txt") else tmp_path / name
    scores = json.loads(fsdet("evaluate", data, detections_path, "--metric", "coco", "--json").out)
    assert (scores["AP"], scores["per_class"]["cat"]["AP50"]) == pytest.approx((100, 100))


def test_class_without_boxes_has_undefined_ap(fsdet, data, tmp_path):
    (tmp_path / "detections.json").write_text(json.dumps([DETECTION | {"label": "[red]x"}]))
    scores = json.loads(fsdet("evaluate", data, tmp_path / "detections.json", "--json").out)
    assert scores == {"AP50": 0, "per_class": {"[red]x": {"AP50": None}, "cat": {"AP50": 0}}}
    assert "[red]x n/a" in " ".join(
        fsdet("evaluate", data, tmp_path / "detections.json").out.split()
    )


@pytest.mark.parametrize(
    ("entries", "expected_message"),
    [
        ([DETECTION | {"image": "other.jpg"}], "other.jpg"),
        ([DETECTION | {"label": "Cat"}], "case-sensitive"),
        ([DETECTION | {"label": 7}], "not a class name"),
        ([DETECTION | {"score": float("nan")}], "finite"),
        ([DETECTION | {"box": [10, 5, 3, 3]}], "in order"),
        ([DETECTION, {"image": "000007.jpg"}], "Detection 2"),
        ([{"image_id": 7, "category_id": 0, "score": 1, "bbox": [1, 1, 3, 3]}], "category_id 0"),
        ({"detections": []}, "a list"),
    ],
)
def test_invalid_detections_are_rejected_with_file_name(
    fsdet, data, tmp_path, entries, expected_message
):
    (tmp_path / "detections.json").write_text(json.dumps(entries))
    output = fsdet("evaluate", data, tmp_path / "detections.json", "--json", code=1)
    assert output.out == "" and expected_message in output.err and "detections.json" in output.err


def test_max_dets_limits_detections_per_class_and_image(fsdet, data, tmp_path):
    path = tmp_path / "detections.json"
    path.write_text(json.dumps([DETECTION, DETECTION | {"score": 1, "box": [0, 0, 2, 2]}]))
    arguments = ["evaluate", data, path, "--metric", "coco", "--json", "--max-dets"]
    assert [json.loads(fsdet(*arguments, limit).out)["AR"] for limit in ("1", "2")] == [0, 100]
    assert "at least 1" in fsdet(*arguments, "0", code=1).err
    assert "--metric coco" in fsdet("evaluate", data, path, "--max-dets", "5", code=1).err
