import struct
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fsdet.data.video_io import count_frames
from fsdet.utils.errors import UserError
from fsdet.video.data import clips
from fsdet.video.data.clips import Clip, read_frames
from fsdet.video.data.dataset import ClipVerifier
from fsdet.video.data.transforms import ClipTransform, sample_frame_indices
from video_helpers import CODECS, create_indexed_frames, write_frames, write_video


def decode_indices(frames, step=8):
    """Return the index of each of `frames`, which come from `create_indexed_frames`."""
    return (np.asarray(frames)[..., 0].mean(axis=(1, 2)) / step).round().astype(int).tolist()


@pytest.mark.parametrize("suffix", [*CODECS, ""])
def test_read_frames_returns_requested_indices(tmp_path, suffix):
    path = tmp_path / f"-concat:片 [a]&%03d;#{suffix}"
    write_clip = write_video if suffix else write_frames
    write_clip(path, create_indexed_frames(24))
    frames = read_frames(path, lambda count: [0, 2, 2, 11, count - 1], 16)
    assert decode_indices(frames) == [0, 2, 2, 11, 23]
    assert frames.shape == (5, 16, 16, 3) and abs(frames[..., 2].mean() - 200) < 8


def test_seeking_matches_sequential_decoding(tmp_path, monkeypatch):
    path = write_video(tmp_path / "long.mp4", create_indexed_frames(1000))
    seek_frames = read_frames(path, lambda count: sample_frame_indices(count, 3), 8)
    monkeypatch.setattr(clips, "SEEK_THRESHOLD", 10_000)
    assert np.array_equal(
        seek_frames, read_frames(path, lambda count: sample_frame_indices(count, 3), 8)
    )


def test_short_clip_repeats_frames(tmp_path):
    one_frame = Clip(write_video(tmp_path / "1.mp4", create_indexed_frames(1, 60)), "")
    three_frames = Clip(write_video(tmp_path / "3.mp4", create_indexed_frames(3, 60)), "")
    assert decode_indices(ClipTransform(4, 32).load_center_crop(one_frame), 60) == [0] * 4
    assert decode_indices(ClipTransform(5, 32).load_random_crop(three_frames, 0), 60) == [
        0,
        0,
        1,
        1,
        2,
    ]


@given(st.integers(1, 400), st.integers(2, 16), st.integers(0, 99))
def test_frame_indices_are_evenly_spaced_and_in_range(count, sample_count, seed):
    test_indices = sample_frame_indices(count, sample_count)
    train_indices = sample_frame_indices(count, sample_count, Random(seed))
    first, last = (1, count - 2) if count - 3 >= sample_count else (0, count - 1)
    assert test_indices == np.floor(np.linspace(first, last, sample_count) + 1e-9).tolist()
    assert 0 <= train_indices[0] <= 5 and count - 6 <= train_indices[-1] < count
    assert np.ptp(np.diff(train_indices)) <= 1
    assert len(set(train_indices)) == min(count, sample_count)


def test_transform_is_seeded_and_shared_by_all_frames(tmp_path):
    frame = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    clip = Clip(write_frames(tmp_path / "static", [frame] * 4), "")
    transform = ClipTransform(4, 32)
    outputs = [
        [transform.load_random_crop(clip, seed), *transform.load_augmented_pair(clip, seed)]
        for seed in (1, 1, 2)
    ]
    for first, same_seed, other_seed in zip(*outputs, strict=True):
        assert first.shape == (4, 32, 32, 3) and (first == first[0]).all()
        assert torch.equal(first, same_seed) and not torch.equal(first, other_seed)


def test_verifier_lists_all_unreadable_clips(tmp_path):
    noise_frames = list(np.random.default_rng(0).integers(0, 256, (60, 48, 64, 3), np.uint8))
    valid, *truncated = (
        write_video(tmp_path / name, noise_frames) for name in ("g.avi", "a.avi", "b.mp4")
    )
    for path in truncated:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    empty = tmp_path / "c.webm"
    empty.touch()
    frame = write_frames(tmp_path / "d", noise_frames[:3]) / "frame1.png"
    frame.write_bytes(frame.read_bytes()[:200])
    with pytest.raises(UserError) as error:
        ClipVerifier(decode_all_images=True).verify(
            [Clip(path, "") for path in (valid, *truncated, empty, frame.parent)]
        )
    assert all(str(path) in str(error.value) for path in (*truncated, empty, frame))
    assert str(valid) not in str(error.value)


def patch_file(path, marker, offset, values):
    """Overwrite `path` with the big-endian int32 `values`, `offset` bytes after `marker`."""
    content = bytearray(path.read_bytes())
    struct.pack_into(f">{len(values)}i", content, content.index(marker) + offset, *values)
    path.write_bytes(content)
    return path


def test_edit_list_trims_video(tmp_path):
    path = write_video(tmp_path / "trimmed.mp4", create_indexed_frames(30))
    patch_file(path, b"elst", 12, [800, 10 * 512])  # 800 ms, from the tenth frame
    assert decode_indices(read_frames(path, lambda count: [0, count - 1], 8)) == [10, 29]


def test_rotation_metadata_is_applied(tmp_path):
    frame = np.zeros((48, 64, 3), np.uint8)
    frame[:, :32] = 255  # the left half, which a 90° rotation maps to the top
    path = write_video(tmp_path / "rotated.mp4", [frame] * 3)
    patch_file(path, b"tkhd", 44, [0, 2**16, 0, -(2**16), 0])
    top, bottom = read_frames(path, lambda _: [1], 8)[0, [0, -1]]
    assert top.min() > 240 and bottom.max() < 15


def test_wrong_frame_count_in_header_is_ignored(tmp_path):
    path = patch_file(
        write_video(tmp_path / "a.avi", create_indexed_frames(20)), b"strh", 40, [99 << 24]
    )
    assert decode_indices(read_frames(path, lambda count: [count - 1], 8)) == [19]


def test_video_over_max_frames_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdet.data.video_io.MAX_FRAMES", 10)
    with pytest.raises(UserError, match="over 10 frames"):
        count_frames(write_video(tmp_path / "long.mp4", create_indexed_frames(30)), decode=False)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_corrupt_video_decodes_or_raises_user_error(tmp_path_factory, seed, count):
    path = write_video(tmp_path_factory.mktemp("clip") / "a.avi", create_indexed_frames(12))
    generator = np.random.default_rng(seed)
    content = np.fromfile(path, np.uint8)
    content[generator.integers(len(content), size=count)] = generator.integers(256, size=count)
    content.tofile(path)
    try:
        assert ClipTransform(4, 32).load_center_crop(Clip(path, "")).shape == (4, 32, 32, 3)
    except UserError as error:
        assert str(path) in str(error)
