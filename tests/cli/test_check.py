import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fsdet.config.loader import load_config
from fsdet.data.benchmarks.voc_shots import get_shot_list_path
from fsdet.experiments.splits import load_splits
from helpers import build_train_arguments, create_noise_image


@pytest.fixture
def voc(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data") / "VOC2007"


def parse_errors(output):
    problems = json.loads(output.out)["problems"]
    return {
        Path(problem["file"]).stem: problem["message"]
        for problem in problems
        if problem["severity"] == "error"
    }


def test_valid_dataset_reports_counts(fsdet, scenes):
    report = json.loads(fsdet("check", scenes, "--json").out)
    assert (report["images"], len(report["boxes"]), report["problems"]) == (121, 20, [])
    assert json.loads(fsdet("check", scenes, "--split", "test", "--json").out)["images"] == 21


def test_all_broken_files_are_listed_before_training(fsdet, voc, tmp_path):
    truncated_path = voc / "JPEGImages/000001.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:1500])
    (voc / "JPEGImages/000002.jpg").write_text("<html>")
    (voc / "JPEGImages/000003.jpg").unlink()
    (voc / "Annotations/000004.xml").unlink()
    errors = parse_errors(fsdet("check", voc, "--json", code=1))
    assert set(errors) == {"000001", "000002", "000003", "trainval"}
    stderr = fsdet(*build_train_arguments(voc.parent, tmp_path / "out"), code=1).err
    assert all(f"00000{index}" in stderr for index in (1, 2, 3, 4))
    assert not (tmp_path / "out").exists()


def test_unlabelled_image_is_a_warning(fsdet, voc):
    create_noise_image().save(voc / "JPEGImages/extra.jpg")
    (problem,) = json.loads(fsdet("check", voc, "--json").out)["problems"]
    assert (Path(problem["file"]).name, problem["severity"]) == ("extra.jpg", "warning")


def test_train_test_leak_is_rejected_with_both_file_names(fsdet, voc, tmp_path):
    with Image.open(voc / "JPEGImages/000110.jpg") as image:
        image.save(voc / "JPEGImages/000005.jpg", "PNG")
    with (voc / "ImageSets/Main/trainval.txt").open("a") as split_file:
        split_file.write("000111\n")
    errors = parse_errors(fsdet("check", voc, "--json", code=1))
    assert set(errors) == {"000005", "000111"} and "000110.jpg" in errors["000005"]
    stderr = fsdet(*build_train_arguments(voc.parent, tmp_path / "out"), code=1).err
    assert "000005.jpg" in stderr and "000110.jpg" in stderr


def test_duplicate_training_image_is_accepted(fsdet, voc):
    shutil.copy(voc / "JPEGImages/000001.jpg", voc / "JPEGImages/000002.jpg")
    assert json.loads(fsdet("check", voc, "--json").out)["problems"] == []


@pytest.mark.parametrize("size", [(160, 128), (120, 96), (320, 256)])
def test_reencoded_copy_is_a_leak_and_edited_image_is_not(fsdet, voc, size):
    with Image.open(voc / "JPEGImages/000110.jpg") as image:
        image.resize(size).save(voc / "JPEGImages/000005.jpg", quality=60)
        image.paste("black", (70, 60, 77, 67))
        image.save(voc / "JPEGImages/000006.jpg", quality=95)
    (voc / "Annotations/000005.xml").write_text("<annotation/>")
    assert set(parse_errors(fsdet("check", voc, "--json", code=1))) == {"000005"}


def test_voc2012_leak_is_excluded_and_rejected_as_shot(fsdet, voc, tmp_path):
    voc2012 = voc.with_name("VOC2012")
    for directory, suffix in (("JPEGImages", "jpg"), ("Annotations", "xml")):
        (voc2012 / directory).mkdir(parents=True)
        shutil.copy(
            voc / directory / f"000100.{suffix}", voc2012 / directory / f"2008_000001.{suffix}"
        )
    (voc2012 / "ImageSets/Main").mkdir(parents=True)
    (voc2012 / "ImageSets/Main/trainval.txt").write_text("2008_000001\n")
    splits = load_splits(load_config("demo", [f"data.root={voc.parent}"]))
    assert splits.sources == ["VOC2007", "VOC2012"]
    assert (len(splits.trainval), len(splits.training + splits.validation)) == (101, 100)

    get_shot_list_path(tmp_path, "red_disc", 1, 0).write_text("2008_000001.jpg\n")
    overrides = [
        "novel_classes=red_disc",
        "shots=1",
        "shot_source=published",
        f"data.shot_lists={tmp_path}",
    ]
    stderr = fsdet(*build_train_arguments(voc.parent, tmp_path / "out", *overrides), code=1).err
    assert all(name in stderr.splitlines()[-1] for name in ("2008_000001.jpg", "000100.jpg"))
