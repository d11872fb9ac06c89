import json
import math
from itertools import product

import numpy as np
import pytest
import torch

from fsdet import video
from fsdet.video.domains import compute_mean_distance, compute_squared_mmd, sample_balanced_indices
from helpers import create_noise_image
from video_helpers import format_overrides, write_frames

TINY = {"pretrained": None, "depth": 18, "width": 8, "size": 32}


def write_constant_clips(directory, intensity, class_count=2):
    """Write `class_count` classes of two clips, in which all pixels equal `intensity`."""
    for name, index in product("abcdef"[:class_count], range(2)):
        write_frames(directory / name / str(index), [np.full((8, 8, 3), intensity, np.uint8)] * 2)
    return directory


def test_distance_metrics_match_their_formulas():
    torch.manual_seed(0)
    first, second = torch.randn(4, 3), torch.randn(4, 3) + 1
    pooled = [*first, *second]
    bandwidth = sum(torch.dist(x, y) ** 2 for x in pooled for y in pooled) / (8 * 7)

    def compute_mean_kernel(xs, ys):
        terms = product(xs, ys, range(-2, 3))
        return (
            sum(math.exp(-(torch.dist(x, y) ** 2) / (2**i * bandwidth)) for x, y, i in terms) / 16
        )

    expected = compute_mean_kernel(first, first) + compute_mean_kernel(second, second)
    expected -= 2 * compute_mean_kernel(first, second)
    assert compute_squared_mmd(first, second) == pytest.approx(expected, 1e-5)
    assert compute_mean_distance(first, first + torch.tensor([3, 0, 4])) == pytest.approx(5)


def test_sampling_is_class_balanced():
    indices = sample_balanced_indices([1, 99], np.random.default_rng(0))
    assert indices.shape == (100, 256) and set(indices.flat) == set(range(100))
    assert (indices == 0).mean() == pytest.approx(0.5, abs=0.02)


def test_unions_are_weighted_by_class_count_and_ranked(fsdet, tmp_path):
    far = write_constant_clips(tmp_path / "far", 250, 6)
    near = write_constant_clips(tmp_path / "near", 20)
    novel = write_constant_clips(tmp_path / "novel", 20)
    argv = ["video", "distance", far, near, novel, *format_overrides(TINY)]
    result = json.loads(fsdet(*argv, "--precision", "fp32", "--json").out)
    distances = {entry["base"]: entry["distance"] for entry in result["ranking"]}
    assert (
        list(distances) == ["near", "far+near", "far"]
        and result["distance"] == distances["near"] < 1e-4
    )
    assert distances["far+near"] == pytest.approx(distances["far"] * 6 / 8, 0.02)
    single_base_result = video.distance(far, novel, settings=TINY, precision="fp32")
    assert single_base_result["distance"] == pytest.approx(distances["far"], 1e-5)
    assert "far+near" in fsdet(*argv, "--kernel").out


def test_image_set_is_nearest_to_itself(scenes, tmp_path):
    for index in range(5):
        create_noise_image(index).save(tmp_path / f"{index}.png")
    to_self = video.distance(scenes, scenes, settings=TINY)
    to_noise = video.distance(scenes, tmp_path, settings=TINY)
    assert 0 < to_self["interval"] < to_self["distance"] < to_noise["distance"] / 3


def test_real_clips_are_nearest_to_same_domain(shared):
    ssv2, arid = shared / "video" / "ssv2-frames", shared / "video" / "arid"
    result = video.distance([ssv2, arid], arid, settings={"size": 64, "frames": 2})
    assert [entry["base"] for entry in result["ranking"]] == [
        "arid",
        "ssv2-frames+arid",
        "ssv2-frames",
    ]
