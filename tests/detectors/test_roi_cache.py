import copy
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close

from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest, Seeds
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.detectors.faster_rcnn.box_predictor import PredictorLoss
from fsdet.detectors.faster_rcnn.roi_cache import (
    RoICacheBuilder,
    build_entry_requests,
    compute_cache_shape,
)
from fsdet.engine.runtime import Runtime
from fsdet.utils.errors import UserError
from helpers import build_tiny_model

CLASSES = list(SCENE_CLASSES)
RUNTIME, SEEDS = Runtime(torch.device("cpu"), kernels="cpu"), Seeds.derive(0, 1)


@pytest.fixture
def model():
    return build_tiny_model(CLASSES, sampled_regions=24)  # so that an entry keeps all its RoIs


@pytest.fixture
def images(scenes, model):
    samples = read_dataset(scenes, "test").samples[:5]
    support = [
        sample.filter_boxes(sample.match_classes(sample.labels[:1]), ignore_others=True)
        for sample in samples
    ]
    return ImageLoader(support, CLASSES, model.build_train_transform(flip=True, crop=0.1))


def compute_update(initial_head, batches):
    """Return the change of each parameter of a copy of `initial_head` after SGD on `batches`."""
    head = copy.deepcopy(initial_head)
    optimizer = torch.optim.SGD(head.parameters(), 0.01, momentum=0.9)
    for rois in batches:
        optimizer.zero_grad()
        sum(PredictorLoss(head)(rois).values()).mean().backward()
        optimizer.step()
    pairs = zip(head.parameters(), initial_head.parameters(), strict=True)
    return [trained - initial for trained, initial in pairs]


def test_cached_update_matches_uncached_update(model, images):
    def extract_rois(requests):
        image_requests = []
        for request in requests:
            entries = build_entry_requests(images, request.sample, SEEDS, 3)
            entry = entries[request.transform_seed]
            image_requests.append(entry._replace(sampling_seed=request.sampling_seed))
        num_samples = model.architecture.sampled_regions
        return model.eval().extract_labeled_features(images[image_requests], num_samples)

    cache = RoICacheBuilder().fill(model, images, SEEDS, 3, 2**30, RUNTIME)
    batches = [
        [SampleRequest(index, step % 3, 10 * step + index) for index in (0, 3, 4)]
        for step in range(4)
    ]
    cached_update = compute_update(model.head, cache.load(batches))
    uncached_update = compute_update(model.head, map(extract_rois, batches))
    assert cached_update[0].abs().max() > 1e-2
    assert_close(cached_update, uncached_update, atol=1e-6, rtol=1e-4)


def test_cache_respects_size_limit_and_resamples_rois(model, images):
    cache = RoICacheBuilder().fill(model, images, SEEDS, 16, 100_000, RUNTIME)
    tensors = cache.features, cache.labels, cache.deltas, cache.ious
    assert 50_000 < sum(tensor.nbytes for tensor in tensors) <= 100_000
    first, second = cache.load([[SampleRequest(0, 0, 1)], [SampleRequest(0, 0, 2)]])
    assert not torch.equal(first.features.sum(1), second.features.sum(1))
    with pytest.raises(UserError, match="cache_megabytes"):
        RoICacheBuilder().fill(model, images, SEEDS, 16, 1000, RUNTIME)


def test_reused_entries_match_recomputed_entries(model, images, capsys):
    builder = RoICacheBuilder()
    builder.fill(model, images, SEEDS, 2, 2**30, RUNTIME)
    subset = replace(images, samples=images.samples[:1:-1])
    reused_cache = builder.fill(model, subset, SEEDS, 3, 2**30, RUNTIME)
    new_cache = RoICacheBuilder().fill(model, subset, SEEDS, 3, 2**30, RUNTIME)
    assert re.findall(r"(\d+) entries to compute", capsys.readouterr().err) == ["10", "3", "9"]
    requests = [SampleRequest(index, seed, 1) for index in range(3) for seed in range(3)]
    (reused,) = reused_cache.load([requests])
    (expected,) = new_cache.load([requests])
    for name in ("features", "labels", "deltas", "ious"):
        assert torch.equal(getattr(reused, name), getattr(expected, name)), name


@given(strategies.integers(1, 200), strategies.integers(1, 16), strategies.integers(512, 10**5))
def test_cache_shape_fits_capacity_and_holds_full_sample(
    image_count, max_transforms, rois_per_image
):
    capacity = image_count * rois_per_image
    transform_count, roi_count = compute_cache_shape(image_count, max_transforms, 512, capacity)
    assert 1 <= transform_count <= max_transforms
    assert 512 <= roi_count <= 1024
    assert transform_count * roi_count <= rois_per_image
