"""fsdet's R101-C4 against detectron2's, on the same seeded weights and real images, in fp32."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fsdet.data.folds import VOC_CLASSES
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.data.transforms import Augmentation
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.initialization import build_detector
from fsdet.detectors.faster_rcnn.losses import subsample_roi_labels
from fsdet.interop.detectron2.conversion import to_detectron2_name
from fsdet.ops.kernels import select_kernels
from fsdet.structures.batch import IGNORED
from reference import (
    assert_same_detections,
    assert_same_training,
    build_detectron2_inputs,
    perturb_weights,
)

pytestmark = [pytest.mark.detectron2, pytest.mark.usefixtures("detectron2")]

TEST_PROPOSAL_COUNT = 40


def build_reference(architecture):
    from detectron2.config import get_cfg
    from detectron2.modeling import build_model

    config = get_cfg()
    config.merge_from_list([
        "MODEL.DEVICE", "cpu",
        "MODEL.RESNETS.DEPTH", architecture.depth,
        "MODEL.RESNETS.STRIDE_IN_1X1", architecture.convention == "msra",
        "MODEL.BACKBONE.FREEZE_AT", 3,
        "MODEL.ROI_HEADS.NUM_CLASSES", 20,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", architecture.sampled_regions,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", architecture.pooled_size,
        "MODEL.RPN.BATCH_SIZE_PER_IMAGE", architecture.sampled_anchors,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN", architecture.train_proposals,
        "MODEL.RPN.POST_NMS_TOPK_TEST", architecture.test_proposals,
    ])  # fmt: skip
    return build_model(config)


@pytest.fixture(scope="module", params=[7, 14])
def models(request):
    roi_count = 32 if request.param == 7 else 12  # a 14×14 RoI costs three times as much
    architecture = FasterRCNNConfig(
        pooled_size=request.param,
        train_proposals=200,
        test_proposals=TEST_PROPOSAL_COUNT,
        sampled_regions=roi_count,
    )
    model = perturb_weights(build_detector(architecture, VOC_CLASSES, None, cosine=False, seed=0))
    model.freeze_through("res3")
    reference = build_reference(architecture)
    weights = {
        to_detectron2_name(name): tensor
        for name, tensor in model.state_dict().items()
        if name != "head.cosine"
    }
    reference.load_state_dict(weights)
    return model, reference


@pytest.fixture(params=["standard", "cpu"])
def pair(request, models):
    select_kernels(models[0], request.param)
    return models


@pytest.fixture(scope="module")
def images(shared):
    samples = read_dataset(shared / "voc-sample").samples
    selected = [sample for sample in samples if sample.path.stem in ("000032", "000063")]
    return ImageLoader(selected, VOC_CLASSES, Augmentation([250], 1333))


@pytest.mark.parametrize("index", [0, 1])
@torch.no_grad()
def test_features_proposals_and_detections_match(pair, images, index):
    batch = images[[SampleRequest(index)]]
    model, reference = (detector.eval() for detector in pair)
    reference_images = reference.preprocess_image(build_detectron2_inputs(batch))
    reference_maps = reference.backbone(reference_images.tensor)
    maps = model.backbone(batch.images, torch.float32)
    (res4,) = batch.images.unpad_features(maps["res4"], 16)
    assert_close(res4, reference_maps["res4"], atol=1e-4, rtol=1e-4)

    proposals = model.proposals(maps, batch.images, 6000, TEST_PROPOSAL_COUNT)
    (reference_proposals,), _ = reference.proposal_generator(reference_images, reference_maps)
    assert_close(
        proposals.boxes[proposals.valid],
        reference_proposals.proposal_boxes.tensor,
        atol=1e-2,
        rtol=0,
    )

    expected = reference(build_detectron2_inputs(batch))[0]["instances"]
    assert_same_detections(model.detect(batch)[0], expected, VOC_CLASSES)


def test_losses_and_gradients_match_on_same_rois(pair, images, monkeypatch):
    assert_same_training(*pair, images[[SampleRequest(0, 0, 5)]], monkeypatch)


def test_losses_and_gradients_match_on_batch(pair, images, monkeypatch):
    """The images have one size, since padding changes detectron2's features, unlike fsdet's."""
    flipped = replace(images, augmentation=Augmentation([200], 1333, flip=True))
    batch = flipped[[SampleRequest(1, 0, 1), SampleRequest(1, 2, 2)]]
    assert not torch.equal(*batch.images.tensor)
    assert_same_training(*pair, batch, monkeypatch)


def test_positive_and_negative_sample_counts_match():
    from detectron2.modeling.sampling import subsample_labels

    generator = torch.Generator().manual_seed(0)
    for length in (40, 600, 3000):
        labels = torch.randint(-1, 4, (1, length), generator=generator)
        positives, negatives = subsample_labels(labels[0], 512, 0.25, 3)
        _, sampled = subsample_roi_labels(labels, 3, torch.tensor([0]), 512)
        assert ((sampled != 3) & (sampled != IGNORED)).sum() == len(positives)
        assert (sampled == 3).sum() == len(negatives)


@pytest.mark.parametrize("is_fused", [False, True], ids=["msra", "detectron1"])
def test_msra_pickle_loads_as_in_detectron2(tmp_path, is_fused):
    from detectron2.checkpoint import DetectionCheckpointer

    architecture = FasterRCNNConfig()
    reference = build_reference(architecture)
    branches = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}
    suffixes = {"weight": "w", "norm.weight": "bn_s", "norm.bias": "bn_b"}
    if not is_fused:
        suffixes |= {"norm.weight": "bn_gamma", "norm.bias": "bn_beta"}
        suffixes |= {"norm.running_mean": "bn_running_mean", "norm.running_var": "bn_running_var"}
    generator = torch.Generator().manual_seed(0)
    blobs = {"fc1000_w": torch.zeros(1000, 2048).numpy(), "fc1000_b": torch.zeros(1000).numpy()}
    for name, tensor in reference.state_dict().items():
        value = torch.rand(tensor.shape, generator=generator).numpy()
        if name.startswith("backbone.stem"):
            suffix = suffixes.get(name.split(".", 3)[3])
            if suffix:
                blobs[("" if suffix == "w" else "res_") + f"conv1_{suffix}"] = value
        elif name.startswith(("backbone.res", "roi_heads.res5")):
            _, stage, block, layer, rest = name.split(".", 4)
            if rest in suffixes:
                blobs[f"{stage}_{block}_branch{branches[layer]}_{suffixes[rest]}"] = value
    blobs["conv1_b"] = torch.rand(64, generator=generator).numpy()  # MSRA's R-50 has one
    path = tmp_path / "R-101.pkl"
    path.write_bytes(pickle.dumps(blobs, protocol=2))

    DetectionCheckpointer(reference).load(str(path))
    model = build_detector(architecture, VOC_CLASSES, str(path), cosine=False, seed=0)
    expected = reference.state_dict()
    for name, tensor in model.state_dict().items():
        if name.startswith(("backbone.", "regions.")):
            assert_close(tensor, expected[to_detectron2_name(name)], atol=0, rtol=0)
