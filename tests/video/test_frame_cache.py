from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdet.engine.runtime import Runtime
from fsdet.video.data import frame_cache
from fsdet.video.data.clips import Clip
from fsdet.video.data.dataset import ClipVerifier
from fsdet.video.data.transforms import (
    MAX_TEMPORAL_OFFSET,
    ClipTransform,
    brighten_clip,
    list_possible_indices,
    sample_frame_indices,
)
from fsdet.video.methods import METHODS
from fsdet.video.methods.dinov2 import DINOv2Method
from video_helpers import build_tiny_model, create_indexed_frames, write_frames, write_video


@given(st.integers(1, 400), st.integers(2, 32), st.integers(0, 1000))
def test_possible_indices_cover_every_sample_and_are_bounded(frame_count, sample_count, seed):
    possible = list_possible_indices(frame_count, sample_count)
    for generator in (None, Random(seed)):
        assert set(sample_frame_indices(frame_count, sample_count, generator)) <= set(possible)
    assert len(possible) <= (1 + MAX_TEMPORAL_OFFSET) * sample_count


@pytest.mark.parametrize(("cache_bytes", "expected_decode_count"), [(2**24, 0), (2**17, 2 * 11)])
def test_cached_frames_equal_decoded_frames(
    tmp_path, monkeypatch, cache_bytes, expected_decode_count
):
    paths = [
        write_video(tmp_path / "long.avi", create_indexed_frames(60, step=4)),
        write_video(tmp_path / "short.mp4", create_indexed_frames(3)),
        write_frames(tmp_path / "frames", create_indexed_frames(12)),
    ]
    subset = ClipVerifier(decode_all_images=True).verify([Clip(path, "a") for path in paths])
    runtime = Runtime(torch.device("cpu"), cache=tmp_path / "cache", cache_bytes=cache_bytes)
    direct = ClipTransform(4, 32)
    cached = frame_cache.cache_frames(direct, [subset], runtime)
    decoded_paths = []

    def read_and_record(path, *arguments):
        decoded_paths.append(path)
        return direct.read_frames(path, *arguments)

    monkeypatch.setattr(frame_cache, "read_frames", read_and_record)
    for clip in subset.clips:
        assert torch.equal(cached.load_center_crop(clip), direct.load_center_crop(clip))
        for seed in range(10):
            expected = direct.load_random_crop(clip, seed)
            assert torch.equal(cached.load_random_crop(clip, seed), expected)
    assert len(decoded_paths) == expected_decode_count
    assert sum(path.stat().st_size for path in runtime.cache.iterdir()) <= cache_bytes


def test_only_dark_clips_are_brightened_by_one_gain():
    frames = np.array([5, 15], np.uint8).reshape(2, 1, 1, 1).repeat(3, axis=3)
    assert brighten_clip(frames, 80)[:, 0, 0, 0].tolist() == [40, 120]
    assert brighten_clip(frames, 200)[:, 0, 0, 0].tolist() == [100, 255]
    assert np.array_equal(brighten_clip(frames, 10), frames)
    assert not brighten_clip(0 * frames, 80).any()


@pytest.mark.parametrize("name", METHODS)
def test_only_dinov2_methods_brighten_by_default(name):
    expected = 80 if issubclass(METHODS[name], DINOv2Method) else 0
    assert build_tiny_model(name).transform.min_brightness == expected
