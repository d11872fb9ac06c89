"""What each release wrote lies in `stored`. It is never written again, and must always open."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from fsdet import Detector, UserError, video
from fsdet.modeling.serialization import read_stored
from fsdet.utils.formats import FORMAT_VERSIONS, parse_header, read_document
from video_helpers import ORDERS, write_corner_order_clips

STORED = Path(__file__).with_name("stored")
each_release = pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda p: p.name)


def read_header(path):
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fsdet"])


def test_each_format_has_a_stored_file_that_opens():
    actual = set()
    for path in [*STORED.rglob("*.json"), *STORED.rglob("*.safetensors")]:
        if kind := read_header(path).get("format", "").removeprefix("fsdet."):
            assert read_document(kind, path) if path.suffix == ".json" else read_stored(path, kind)
            actual.add(kind)
    assert FORMAT_VERSIONS.keys() - {"patches", "outputs"} <= actual


def test_older_version_is_migrated_and_newer_one_refused():
    (path,) = STORED.glob("0.1/detection/base/*/model.safetensors")
    assert (read_header(path)["version"], read_header(path)["detector"]) == (1, "faster_rcnn_c4")
    description = read_stored(path, "model").description
    assert (description["version"], description["detector"]) == (2, "faster_rcnn")
    with pytest.raises(UserError, match="Upgrade fsdet"):
        parse_header("model", description | {"version": 3}, path)


@each_release
def test_its_detectors_find_what_they_found(release):
    for name, best in json.loads((release / "predictions.json").read_bytes()).items():
        actual = Detector.load(release / name, "cpu", "fp32").predict(release / "scene.jpg", 0)
        assert (actual.labels[0], actual.scores[0]) == (
            best["label"],
            pytest.approx(best["score"], abs=1e-3),
        )
        assert actual.boxes[0].tolist() == pytest.approx(best["box"], abs=0.1)


@each_release
@pytest.mark.parametrize("name", ["detection", "fit", "video"])
def test_its_results_give_their_report_and_figures(fsdet, release, tmp_path, name):
    def read_figures(directory):
        texts = (path.read_text("utf-8") for path in directory.rglob("table.csv"))
        rows = [row for text in texts for row in csv.DictReader(text.splitlines())]
        return [row.get("mean", row.get("accuracy")) for row in rows]

    copy = shutil.copytree(release / name, tmp_path / name, ignore=shutil.ignore_patterns("*.csv"))
    fsdet("report", copy)
    assert any(copy.rglob("report.html")) and read_figures(copy) == read_figures(release / name)


@each_release
def test_its_video_model_scores_its_episodes_as_it_did(release, tmp_path):
    patterns = ("models/*", "episodes/*", "scores/*/*")
    (model,), (episodes,), (scores,) = ((release / "video").glob(item) for item in patterns)
    clips, shape = (
        write_corner_order_clips(tmp_path, ORDERS[5:8], 2),
        {"ways": 3, "shots": 1, "episodes": 20},
    )
    actual = video.evaluate(clips, model=model, episode_file=episodes, precision="fp32", **shape)
    assert actual["accuracy"] == pytest.approx(read_header(scores)["accuracy"])
