import pytest
import torch
from hypothesis import given, strategies
from torch.testing import assert_close
from torchvision import ops

from fsdet.ops.boxes import BoxCoder, compute_giou_loss, pairwise_iou
from fsdet.ops.cpu.nms import EarlyStoppingNMS
from fsdet.ops.matcher import Matcher
from fsdet.ops.nms import ProposalNMS, compute_nms_mask
from fsdet.ops.sampling import generate_random_keys, subsample_labels
from fsdet.structures.batch import IGNORED, PADDING
from helpers import draw_box_lists

BACKGROUND = 3
BOXES = draw_box_lists(1).map(lambda boxes: torch.tensor(boxes).float())


def subsample(labels, seeds, num_samples):
    keys = generate_random_keys(seeds, labels.shape[1])
    return subsample_labels(labels, num_samples, 0.25, BACKGROUND, keys)


@given(BOXES, BOXES)
def test_iou_matches_torchvision(first, second):
    assert_close(pairwise_iou(first, second), ops.box_iou(first, second))


@given(BOXES)
def test_giou_loss_and_gradient_match_torchvision(boxes):
    targets, boxes = boxes.flip(0) + 0.25, boxes.requires_grad_()
    losses = [loss(boxes, targets) for loss in (compute_giou_loss, ops.generalized_box_iou_loss)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss.sum(), boxes) for loss in losses))


@given(BOXES)
def test_decoding_inverts_encoding(boxes):
    coder, targets = BoxCoder(10, 5), boxes.flip(0)
    assert_close(coder.decode(boxes, coder.encode(boxes, targets)), targets, atol=1e-3, rtol=0)


@pytest.mark.parametrize("nms_class", [ProposalNMS, EarlyStoppingNMS])
@given(draw_box_lists(1, 60, extent=8), strategies.integers(1, 8), strategies.integers(2, 9))
def test_proposal_nms_keeps_the_best_valid_boxes_of_each_image(nms_class, boxes, topk, period):
    boxes = torch.tensor([boxes, boxes[::-1]]).float()
    valid = (torch.arange(boxes.shape[1]) % period != 1).expand(2, -1)
    indices, is_filled = nms_class(0.3)(boxes * valid[..., None], valid, topk)
    for image in range(2):
        expected = valid[image].nonzero().flatten()
        expected = expected[ops.nms(boxes[image, expected], -expected.float(), 0.3)]
        assert indices[image, is_filled[image]].tolist() == expected[:topk].tolist()


@given(draw_box_lists(1, 12, extent=8))
def test_groups_do_not_suppress_each_other_even_near_3500_pixels(boxes):
    boxes, count = torch.tensor(boxes).float() * 1.01 + 3500, len(boxes)
    scores = torch.linspace(1, 0, count)
    groups = torch.tensor([0, 999]).repeat_interleave(count)
    keep_masks = compute_nms_mask(boxes.repeat(2, 1), scores.repeat(2), groups, 0.51)
    for keep_mask in keep_masks.view(2, count):
        assert keep_mask.nonzero().flatten().tolist() == ops.nms(boxes, scores, 0.51).tolist()


@given(
    strategies.lists(strategies.integers(IGNORED, BACKGROUND), min_size=1, max_size=60),
    strategies.integers(0, 2**32),
)
def test_sampling_fills_quotas_and_ignores_padding(values, seed):
    labels, seeds = torch.tensor([values]), torch.tensor([seed])
    indices, sampled = subsample(labels, seeds, 16)
    is_filled = sampled != IGNORED
    positive_count = min(sum(0 <= value < BACKGROUND for value in values), 4)
    assert (is_filled & (sampled != BACKGROUND)).sum() == positive_count
    assert (sampled == BACKGROUND).sum() == min(values.count(BACKGROUND), 16 - positive_count)
    assert torch.equal(labels.gather(1, indices)[is_filled], sampled[is_filled])
    assert len(indices.unique()) == indices.numel()
    padded_indices, padded = subsample(torch.tensor([values + [IGNORED] * 9]), seeds, 16)
    assert torch.equal(padded_indices[padded != IGNORED], indices[is_filled])


def test_sampling_is_uniform():
    indices, _ = subsample(torch.full((4000, 20), BACKGROUND), torch.arange(4000), 5)
    assert indices.flatten().bincount().tolist() == pytest.approx([1000] * 20, abs=100)


def test_random_keys_match_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # for seed 0
    keys = generate_random_keys(torch.tensor([0]), 3)
    assert keys.tolist() == [[key % 2**62 for key in published]]


def test_ignored_object_is_neither_foreground_nor_background():
    gt_boxes = torch.tensor([[[0.0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 0, 0]]])
    gt_labels = torch.tensor([[1, IGNORED, PADDING]])
    boxes = torch.tensor([[[0.0, 0, 10, 9], [20, 0, 30, 9], [20, 0, 30, 2], [0, 0, 10, 10]]])
    valid = torch.tensor([[True, True, True, False]])
    labels, _, _ = Matcher(0.5, 0.5)(boxes, valid, gt_boxes, gt_labels, BACKGROUND)
    assert labels.tolist() == [[1, IGNORED, BACKGROUND, IGNORED]]
