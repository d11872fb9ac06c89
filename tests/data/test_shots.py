import json
from collections import Counter

import pytest
from hypothesis import given, strategies

from fsdet.data.benchmarks.voc_shots import (
    SHOT_COUNTS,
    get_shot_list_path,
    load_published_shots,
    regenerate_shot_lists,
)
from fsdet.data.folds import FOLD_TABLES, VOC_CLASSES, get_novel_classes, split_classes
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.names import get_image_stem
from fsdet.data.shots import Shot, build_support_samples, read_shots, sample_shots, write_shots
from fsdet.utils.errors import UserError
from fsdet.utils.io import read_lines
from helpers import make_sample

SAMPLES = [
    make_sample(f"p{i}", ["cow", "cow", "dog", "cow"], difficult=[False, i % 2, False, True])
    for i in range(8)
]


@pytest.fixture(scope="module")
def trainval(unpacked):
    return read_dataset(unpacked("voc-annotations"), "trainval", require_images=False).samples


def test_every_voc_fold_has_15_base_and_5_novel_classes():
    for table in FOLD_TABLES.keys() - {"coco"}:
        for fold_number in (1, 2, 3, 4):
            fold = split_classes(VOC_CLASSES, get_novel_classes(table, fold_number))
            assert (len(fold.base), sorted(fold.classes)) == (15, list(VOC_CLASSES))
    assert get_novel_classes("standard", 3) == ("boat", "cat", "motorbike", "sheep", "sofa")
    assert get_novel_classes("alphabetical", 2) == ("bus", "car", "cat", "chair", "cow")


@given(strategies.integers(0, 10**6), strategies.integers(1, 7), strategies.permutations(SAMPLES))
def test_sampled_shots_are_exact_nested_and_not_difficult(seed, count, shuffled):
    shots = sample_shots(SAMPLES, ["cow", "dog"], count, seed)
    assert Counter(shot.label for shot in set(shots)) == {"cow": count, "dog": count}
    assert not any(shot.sample.difficult[shot.index] for shot in shots)
    assert set(shots) < set(sample_shots(SAMPLES, ["cow", "dog"], count + 1, seed))
    assert shots[:count] == sample_shots(shuffled, ["cow"], count, seed)
    assert len({shot.sample for shot in shots[:count]}) == count


def test_different_seeds_sample_different_shots():
    assert len({tuple(sample_shots(SAMPLES, ["cow"], 3, seed)) for seed in range(5)}) == 5


def test_too_few_boxes_error_does_not_count_duplicate_images():
    duplicate = make_sample("z", SAMPLES[0].labels, difficult=SAMPLES[0].difficult, content="p0")
    with pytest.raises(UserError, match="cow has 12 usable boxes"):
        sample_shots([*SAMPLES, duplicate], ["cow"], 13, 0)


def test_shot_file_round_trips_and_rejects_unknown_box(tmp_path):
    path = tmp_path / "shots.json"
    shots = sample_shots(SAMPLES, ["cow", "dog"], 3, 0)
    write_shots(path, shots, {})
    assert read_shots(path, SAMPLES, ["cow", "dog"], 3) == shots
    with pytest.raises(UserError, match="3 of cow"):
        read_shots(path, SAMPLES, ["cow"], 5)
    document = json.loads(path.read_text())
    document["shots"][0]["box"] = [50, 50, 60, 60]
    path.write_text(json.dumps(document))
    with pytest.raises(UserError, match="has no cow at"):
        read_shots(path, SAMPLES, ["cow"], 3)


@pytest.mark.parametrize(
    ("grouping", "other_objects", "expected"),
    [
        ("picture", "ignore", [(2, 2), (1, 3)]),
        ("picture", "background", [(2, 0), (1, 0)]),
        ("picture", "keep", [(4, 0), (4, 0)]),
        ("box", "background", [(1, 0)] * 3),
    ],
)
def test_support_samples_contain_only_their_shots(grouping, other_objects, expected):
    shots = [Shot(SAMPLES[0], 0), Shot(SAMPLES[0], 1), Shot(SAMPLES[0], 0)]
    support = build_support_samples(shots, grouping, other_objects)
    assert [(len(sample.labels), len(sample.ignored)) for sample in support] == expected
    if other_objects != "keep":
        assert {label for sample in support for label in sample.labels} == {"cow"}


@pytest.mark.parametrize("stems", [["p0", "p1"], ["p0", "p0"]], ids=["surplus", "repeat"])
def test_surplus_boxes_are_subsampled_deterministically(tmp_path, stems):
    text = "".join(f"/other/root/{stem}.jpg\n" for stem in stems)
    get_shot_list_path(tmp_path, "cow", 5, 0).write_text(text)
    shots = load_published_shots(SAMPLES, ["cow"], 5, 0, tmp_path)
    assert len(shots) == 5 and {shot.sample.path.stem for shot in shots} == set(stems)
    assert any(shot.sample.difficult[shot.index] for shot in shots)
    assert shots == load_published_shots(SAMPLES, ["cow"], 5, 0, tmp_path)


@pytest.mark.parametrize(("seed", "cause"), [(0, "cannot be regenerated"), (1, "VOC2012")])
def test_missing_shot_list_error_names_cause(tmp_path, seed, cause):
    with pytest.raises(UserError, match=cause):
        load_published_shots(SAMPLES, ["cow"], 5, seed, tmp_path)


def test_all_2900_published_lists_are_regenerated(unpacked, trainval):
    directory = unpacked("vocsplit") / "vocsplit"
    list_count = 0
    for seed in range(1, 30):
        for (name, count), stems in regenerate_shot_lists(trainval, seed).items():
            lines = read_lines(get_shot_list_path(directory, name, count, seed))
            assert stems == [get_image_stem(line) for line in lines]
            list_count += 1
    assert list_count == 2900


def test_every_published_list_yields_exact_shot_count(unpacked, trainval, tmp_path):
    directory = unpacked("vocsplit") / "vocsplit"
    for seed in range(30):
        for count in SHOT_COUNTS:
            shots = load_published_shots(trainval, VOC_CLASSES, count, seed, directory)
            assert Counter(shot.label for shot in shots) == dict.fromkeys(VOC_CLASSES, count)
    assert shots == load_published_shots(trainval, VOC_CLASSES, 10, 29, tmp_path)


def test_min_size_skips_thin_boxes_and_images_without_another():
    thin, large = [0, 0, 31, 90], [0, 0, 32, 32]
    samples = [make_sample("0", "aa", [thin, large]), make_sample("1", "a", [thin])]
    (shot,) = sample_shots(samples, ["a"], 1, seed=0, min_size=32)
    assert list(shot.box) == large
    with pytest.raises(UserError, match="a has 1 usable boxes"):
        sample_shots(samples, ["a"], 2, seed=0, min_size=32)
