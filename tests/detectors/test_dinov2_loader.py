import pytest
import torch

from fsdet.data.sampler import SampleRequest
from fsdet.detectors.dinov2.loader import PatchLoader
from fsdet.detectors.dinov2.pixels import PIXELS_PER_SIDE, encode_pixels, unpack_pixels
from helpers import make_sample


@pytest.mark.parametrize("seed", range(8))
def test_flip_and_crop_keep_boxes_aligned_with_features(seed):
    maps = torch.zeros(20, 25, 1)
    maps[6:10, 5:12] = 1
    sample = make_sample("a", ["a"], [[40, 60, 96, 100]])
    loader = PatchLoader(lambda _: maps, [sample], ["a"], flip=True, crop=0.25)
    (batch,) = loader.load_batch([SampleRequest(0, seed)]).groups
    y, x = (batch.maps[0, ..., 0] > 0.5).nonzero().T
    expected = [x.min(), y.min(), x.max() + 1, y.max() + 1]
    assert batch.boxes[0, 0].tolist() == pytest.approx([int(edge) for edge in expected], abs=0.75)


@pytest.mark.parametrize("seed", range(8))
def test_shrinking_and_flipping_keep_boxes_aligned_with_pixels(seed):
    image = torch.zeros(1, 280, 280, 3, dtype=torch.uint8)
    image[:, 63:147, 77:161] = 255  # the edges are in the middle of patches
    maps = torch.cat([encode_pixels(image)[0].float(), torch.zeros(20, 20, 64)], dim=2)
    sample = make_sample("a", ["a"], [[55, 45, 115, 105]])
    loader = PatchLoader(lambda _: maps, [sample], ["a"], True, 0.1, shrink=0.6, has_pixels=True)
    (batch,) = loader.load_batch([SampleRequest(0, seed)]).groups
    y, x = (unpack_pixels(batch.maps)[0, 0] > 0.5).nonzero().T
    expected = torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]) / PIXELS_PER_SIDE
    assert batch.boxes[0, 0].tolist() == pytest.approx(expected.tolist(), abs=0.15)
    assert all(8 <= side <= 20 and side % 2 == 0 for side in batch.maps.shape[1:3])
