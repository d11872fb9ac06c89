import shutil
from dataclasses import replace

import pytest
import torch

from fsdet.data.checks import decode_images
from fsdet.data.formats.dataset import read_dataset
from fsdet.engine.feature_cache import open_model_cache
from fsdet.engine.feature_store import HEADER_BYTES
from fsdet.engine.runtime import Runtime
from helpers import build_tiny_dinov2

FEATURE_BYTES = 8 * 8 * 128 * torch.float16.itemsize  # per image, for the tiny model
FILE_BYTES = FEATURE_BYTES + HEADER_BYTES


@pytest.fixture(scope="module")
def samples(scenes):
    return decode_images(read_dataset(scenes, "trainval")).samples


def open_cache(directory, model=None, max_bytes=2**30):
    runtime = Runtime(torch.device("cpu"), cache=directory, cache_bytes=max_bytes)
    return open_model_cache(model or build_tiny_dinov2("a"), runtime)


def record_backbone_calls(model):
    calls = []
    model.trunk.register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_cache_key_ignores_file_name_and_classes(samples, tmp_path):
    expected = open_cache(tmp_path / "other").read(samples[0])
    open_cache(tmp_path).fill(samples[:3], FEATURE_BYTES)
    model = build_tiny_dinov2("xyz")
    assert model.feature_bytes == FEATURE_BYTES
    calls = record_backbone_calls(model)
    renamed = replace(samples[0], path=tmp_path / "moved.jpg")
    assert torch.equal(open_cache(tmp_path, model).read(renamed), expected)
    assert not calls


@pytest.mark.parametrize("changes", [{"seed": 1}, {"grid": 6}, {"read_layers": [2]}])
def test_different_backbone_misses_cache(samples, tmp_path, changes):
    open_cache(tmp_path).read(samples[0])
    model = build_tiny_dinov2("a", **changes)
    calls = record_backbone_calls(model)
    open_cache(tmp_path, model).read(samples[0])
    assert len(calls) == 1


def test_damaged_file_is_recomputed(samples, tmp_path):
    expected = open_cache(tmp_path).read(samples[0]).clone()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    assert torch.equal(open_cache(tmp_path).read(samples[0]), expected)


@pytest.mark.parametrize("file_count", [0, 5, 80])
def test_eviction_enforces_limit_and_keeps_unrelated_files(samples, tmp_path, file_count):
    (tmp_path / "model.safetensors").write_bytes(b"")
    max_bytes = file_count * FILE_BYTES
    cache = open_cache(tmp_path, max_bytes=max_bytes)
    for sample in samples:
        cache.read(sample)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= max_bytes
    assert (tmp_path / "model.safetensors").exists()
    assert (len([*tmp_path.iterdir()]) > 1) == (file_count > 0)


def test_refilling_cache_at_capacity_evicts_nothing(samples, tmp_path):
    open_cache(tmp_path).fill(samples[:5], FEATURE_BYTES)
    open_cache(tmp_path, max_bytes=5 * FILE_BYTES).fill(samples[:5], FEATURE_BYTES)
    assert len([*tmp_path.iterdir()]) == 5


def test_full_disk_disables_cache_writes(samples, tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cache = open_cache(tmp_path)
    cache.fill(samples, FEATURE_BYTES)
    assert "far slower" in capsys.readouterr().err
    assert cache.read(samples[0]).shape == (8, 8, 128)
    assert not [*tmp_path.iterdir()]
