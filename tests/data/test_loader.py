from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import Image

from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest, Seeds
from fsdet.data.transforms import Augmentation, ImageTransform, compute_scaled_size
from fsdet.structures.batch import IGNORED
from fsdet.structures.samples import list_class_names
from fsdet.utils.errors import UserError
from helpers import draw_box_lists, make_sample

AUGMENTATION = Augmentation([100, 160, 240], 333, flip=True, crop=0.2)
CPU = torch.device("cpu")


@given(draw_box_lists(1, 1), strategies.integers(0, 2**32))
def test_transformed_box_matches_transformed_pixels(boxes, seed):
    box = [*boxes[0][:2], boxes[0][2] + 8, boxes[0][3] + 8]
    image = Image.new("L", (260, 210))
    image.paste(255, box)
    transform = AUGMENTATION.sample_transform(*image.size, seed)
    transformed = transform.apply_sample(make_sample("a", ["cat"], [box]))
    pixel_box = transform.apply_image(image).point(lambda value: 255 * (value > 64)).getbbox()
    if transformed.labels:
        np.testing.assert_allclose(transformed.boxes[0], pixel_box, atol=1.01)
    elif pixel_box and min(pixel_box[2] - pixel_box[0], pixel_box[3] - pixel_box[1]) > 1:
        np.testing.assert_allclose(transformed.ignored[0], pixel_box, atol=1.01)


def test_mostly_cropped_box_is_ignored():
    sample = make_sample("a", ["in", "cut", "out"], [[30, 0, 50, 9], [0, 0, 30, 9], [0, 0, 9, 9]])
    transformed = ImageTransform((20, 0, 120, 100), (100, 100)).apply_sample(sample)
    assert (transformed.labels, transformed.ignored.tolist()) == (("in",), [[0, 0, 10, 9]])


def test_scaled_size_is_capped_by_long_side():
    assert compute_scaled_size(500, 375, 800, 1333) == (1067, 800)
    assert compute_scaled_size(100, 500, 800, 1333) == (267, 1333)


@given(strategies.integers(0, 1000), strategies.integers(1, 30), strategies.integers(0, 5))
def test_each_epoch_yields_every_sample_once(seed, count, epoch):
    requests = [
        Seeds.derive(seed, 0).get_request(epoch * count + position, count)
        for position in range(count)
    ]
    assert sorted(request.sample for request in requests) == list(range(count))
    assert len({request.transform_seed for request in requests}) == count


def test_workers_yield_identical_batches_with_labels_mapped_by_name(scenes):
    samples = read_dataset(scenes, "test").samples
    classes = list_class_names(samples)[::-1]
    micro_batches = [
        [Seeds.derive(0, 0).get_request(position, len(samples))] for position in range(4)
    ]
    loader = ImageLoader(samples, classes, AUGMENTATION)
    serial = list(loader.load(micro_batches, CPU, workers=0))
    parallel = list(loader.load(micro_batches, CPU, workers=2))
    for first, second, (request,) in zip(serial, parallel, micro_batches, strict=True):
        assert torch.equal(first.images.tensor, second.images.tensor)
        class_indices = [index for index in first.labels[0].tolist() if index > IGNORED]
        assert {classes[index] for index in class_indices} <= set(samples[request.sample].labels)


def test_missing_image_in_worker_raises_user_error(tmp_path):
    loader = ImageLoader(
        [replace(make_sample("a", []), path=tmp_path / "missing.jpg")], [], AUGMENTATION
    )
    with pytest.raises(UserError, match=r"^\S+missing\.jpg cannot be decoded"):
        list(loader.load([[SampleRequest(0)]], CPU, workers=1))
