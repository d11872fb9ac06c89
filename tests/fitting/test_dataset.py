"""How `fit` selects its images, splits them into folds and tiles them."""

from dataclasses import replace

import pytest
from hypothesis import given, strategies

from fsdet.data.transforms import Augmentation
from fsdet.fitting.augmentation import select_training_tiles
from fsdet.fitting.dataset import count_boxes, select_shot_images, split_into_folds
from fsdet.fitting.resolution import list_resolutions
from fsdet.structures.samples import list_class_names
from helpers import make_sample

LABELS = strategies.lists(strategies.lists(strategies.sampled_from("abc"), max_size=4), max_size=25)
SEEDS = strategies.integers(0, 99)
SQUARE = Augmentation([448], 448, square=True)


def make_samples(labels):
    return [make_sample(f"p{index}", names) for index, names in enumerate(labels)]


@given(LABELS, strategies.integers(1, 5), SEEDS)
def test_images_are_selected_until_each_class_has_enough_boxes(labels, count, seed):
    samples = make_samples([*labels, *[["a", "b", "c"]] * 5])
    selected = select_shot_images(samples, "abc", count, seed)
    assert min(count_boxes(selected)[name] for name in "abc") >= count
    for index, sample in enumerate(selected):
        assert any(count_boxes(selected[:index])[name] < count for name in sample.labels)
    assert select_shot_images(samples[::-1], "abc", count, seed) == selected


def test_duplicates_and_difficult_boxes_do_not_count_as_shots(capsys):
    samples = [make_sample(name, "aa", difficult=[0, 1], content="same") for name in "xy"]
    assert len(select_shot_images(samples, "a", 2, 0)) == 1
    assert "all are used: 1 of a" in capsys.readouterr().err


@given(LABELS, SEEDS)
def test_each_image_is_held_out_once(labels, seed):
    samples = make_samples(labels)
    folds = split_into_folds(samples, 3, seed)
    assert sorted(s.name for fold in folds for s in fold) == sorted(s.name for s in samples)
    assert len(folds) >= min(len(samples), 2)


@given(SEEDS)
def test_rare_class_is_spread_over_folds(seed):
    samples = make_samples(["ab"] * 3 + ["a"] * 9)
    assert [list_class_names(fold) for fold in split_into_folds(samples, 3, seed)] == [
        ["a", "b"]
    ] * 3


@given(SEEDS)
def test_duplicates_stay_in_one_fold(seed):
    copies = [make_sample(f"cat_jpg.rf.{digit * 32}", "a") for digit in "123"]
    duplicates = [make_sample(name, "a", content="same") for name in "xy"]
    folds = split_into_folds([*copies, *duplicates, *make_samples("aaaa")], 3, seed)
    for group in (copies, duplicates):
        assert any(set(group) <= set(fold) for fold in folds)


@pytest.mark.parametrize(
    ("side", "box", "tile"), [(4000, 56, 896), (4000, 8, 448), (4000, 300, None), (640, 5, None)]
)
def test_only_large_images_with_small_objects_are_tiled(side, box, tile):
    sample = replace(make_sample("p", "a", [[0, 0, box, box]]), width=side, height=side)
    for is_resizable in (False, True):
        (resolution,) = list_resolutions([sample], SQUARE, None, is_resizable)
        assert resolution.tile == tile


@given(strategies.integers(0, 2950), strategies.integers(0, 1950))
def test_every_box_is_untruncated_in_some_training_tile(left, top):
    sample = make_sample("p", "a", [[left, top, left + 40, top + 40]])
    sample = replace(sample, width=3000, height=2000)
    transforms = select_training_tiles(sample, 448, SQUARE)
    tile_boxes = [transform.apply_sample(sample).boxes for transform in transforms]
    assert any(len(boxes) and (boxes[0, 2:] - boxes[0, :2]).min() > 39.9 for boxes in tile_boxes)
    assert any(not len(boxes) for boxes in tile_boxes)
