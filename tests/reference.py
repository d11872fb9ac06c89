"""Comparing a model with one of detectron2."""

import torch
from torch.testing import assert_close

from fsdet.interop.detectron2.conversion import to_detectron2_name
from fsdet.ops.sampling import generate_random_keys, subsample_labels
from fsdet.structures.batch import IGNORED, PADDING

DETECTRON2_LOSS_NAMES = {
    "proposal_class": "loss_rpn_cls",
    "proposal_box": "loss_rpn_loc",
    "region_class": "loss_cls",
    "region_box": "loss_box_reg",
}


@torch.no_grad()
def perturb_weights(model):
    """Perturb `model` so that no layer is the identity, which would hide errors, and return it.

    Its scores also spread out, so that few of them tie.
    """
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if ".norm." in name or name.startswith("affine"):
            noise = torch.randn(tensor.shape, generator=generator) * 0.05
            tensor += noise if name.endswith(("bias", "mean")) else noise * tensor
    model.head.cls_score.weight *= 3
    model.head.bbox_pred.weight *= 10
    model.head.normalize_weights()
    return model


def build_detectron2_inputs(batch):
    """Convert `batch` to the list of dicts that detectron2's models take."""
    from detectron2.structures import Boxes, Instances

    inputs = []
    for image, boxes, labels, (width, height) in zip(
        batch.images.unpad_images(),
        batch.boxes,
        batch.labels,
        batch.original_sizes.tolist(),
        strict=True,
    ):
        image = image.flip(-1).permute(2, 0, 1)
        valid_mask = labels != PADDING
        objects = Instances(
            image.shape[1:], gt_boxes=Boxes(boxes[valid_mask]), gt_classes=labels[valid_mask]
        )
        inputs.append({"image": image, "instances": objects, "width": width, "height": height})
    return inputs


def assert_same_detections(detections, instances, classes):
    """Assert that `detections` of `classes` match detectron2's `instances`."""
    assert len(detections) > 10
    assert_close(torch.tensor(detections.scores), instances.scores, atol=1e-4, rtol=0)
    # Scores that tie within rounding may come in either order.
    scores_match = (torch.tensor(detections.scores)[:, None] - instances.scores).abs() < 1e-4
    class_indices = torch.tensor([classes.index(label) for label in detections.labels])
    distances = torch.cdist(torch.tensor(detections.boxes), instances.pred_boxes.tensor, torch.inf)
    boxes_match = distances < 2e-2
    matches = scores_match & boxes_match & (class_indices[:, None] == instances.pred_classes)
    assert matches.any(dim=0).all() and matches.any(dim=1).all()


def patch_detectron2_sampling(monkeypatch, seeds, proposal_count):
    """Make detectron2 sample anchors and RoIs with fsdet's `seeds`. It still labels them itself."""

    def build_sampler(seeds):
        remaining = iter(seeds[:, None])

        def sample(labels, count, positive_fraction, background):
            keys = generate_random_keys(next(remaining), len(labels))
            indices, sampled = subsample_labels(
                labels[None].long(), count, positive_fraction, background, keys
            )
            is_positive = (sampled != background) & (sampled != IGNORED)
            return indices[is_positive], indices[sampled == background]

        return sample

    def append_ground_truth(ground_truth, proposals):
        # Otherwise the ground truth would have other indices than in fsdet's padded proposals.
        assert all(len(image_proposals) == proposal_count for image_proposals in proposals)
        return append(ground_truth, proposals)

    from detectron2.modeling.proposal_generator import rpn
    from detectron2.modeling.roi_heads import roi_heads

    append = roi_heads.add_ground_truth_to_proposals
    monkeypatch.setattr(rpn, "subsample_labels", build_sampler(~seeds))
    monkeypatch.setattr(roi_heads, "subsample_labels", build_sampler(seeds))
    monkeypatch.setattr(roi_heads, "add_ground_truth_to_proposals", append_ground_truth)


def assert_same_training(model, reference, batch, monkeypatch, **options):
    """Assert that `model` and `reference` have equal losses and gradients on `batch`."""
    from detectron2.utils.events import EventStorage

    patch_detectron2_sampling(monkeypatch, batch.seeds, model.architecture.train_proposals)
    model.train().zero_grad()
    reference.train().zero_grad()
    with EventStorage():
        expected = reference(build_detectron2_inputs(batch))
    losses = {term: loss.mean() for term, loss in model.compute_losses(batch, **options).items()}
    for term, reference_term in DETECTRON2_LOSS_NAMES.items():
        assert expected[reference_term] > 0
        assert_close(losses[term], expected[reference_term], atol=0, rtol=1e-4)

    sum(expected.values()).backward()
    sum(losses.values()).backward()
    reference_parameters = dict(reference.named_parameters())
    for name, parameter in model.named_parameters():
        gradient = reference_parameters[to_detectron2_name(name)].grad
        assert (parameter.grad is None) == (gradient is None), name
        if gradient is not None:  # one ReLU that rounds the other way moves it by 1e-3
            assert (parameter.grad - gradient).norm() <= 5e-3 * gradient.norm(), name
