import json
import shutil

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional
from torch.testing import assert_close

from fsdet import Detector
from fsdet.cli.main import main
from fsdet.config.loader import load_config
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.detectors.faster_rcnn.box_predictor import PredictorLoss
from fsdet.detectors.faster_rcnn.initialization import build_calibration
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import read_stored
from helpers import (
    assert_same_weights,
    build_tiny_model,
    build_train_arguments,
    create_noise_image,
    make_detections,
    read_last_weights,
    read_results,
)

CLASSES = list(SCENE_CLASSES)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("imagenet") / "resnet.pth"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 30)
    torch.save(network.state_dict(), path)
    return network.eval(), path


@pytest.fixture(scope="module")
def build_arguments(scenes, classifier):
    defrcn_overrides = ["recipe=defrcn", f"finetune.calibration={classifier[1]}"]

    def build_defrcn_arguments(output, *overrides):
        return build_train_arguments(scenes, output, *defrcn_overrides, *overrides)

    return build_defrcn_arguments


@pytest.fixture(scope="module")
def run(build_arguments, tmp_path_factory):
    output = tmp_path_factory.mktemp("defrcn")
    assert main(build_arguments(output)) == 0
    return output


@pytest.fixture(scope="module")
def fsod_run(build_arguments, run, tmp_path_factory):
    output = tmp_path_factory.mktemp("defrcn_fsod")
    shutil.copytree(run / "base", output / "base")
    assert main(build_arguments(output, "recipe=defrcn_fsod", "finetune.other_objects=keep")) == 0
    return output


@pytest.mark.parametrize(
    ("recipe", "step_counts"),
    [("defrcn", [1000, 1500, 2000, 2500, 4000]), ("defrcn_fsod", [800, 1200, 1600, 2000, 4000])],
)
def test_schedules_match_published_values(recipe, step_counts):
    config = load_config("split1_5shot", [f"recipe={recipe}"])
    for shot_count, step_count in zip((1, 2, 3, 5, 10), step_counts, strict=True):
        schedule = config.finetune.get_schedule(shot_count)
        assert (schedule.steps, schedule.drops) == (step_count, [step_count * 0.8])
    assert (config.recipe, config.model.affine, config.finetune.dropout) == (recipe, True, 0.8)


def test_gradient_decoupled_layers_scale_backbone_gradients(scenes):
    model = build_tiny_model(CLASSES, affine=True)
    loader = ImageLoader(read_dataset(scenes, "test").samples, CLASSES, model.test_transform)
    batch = loader[[SampleRequest(0)]]
    layers = [model.backbone.res4.blocks[0].conv2, model.affine_rpn, model.affine_rcnn]
    weights = [layer.weight for layer in layers]

    def compute_gradients(loss_prefix, rpn_scale=1, roi_scale=1):
        rpn_losses, rois = model.compute_rois(batch, rpn_scale, roi_scale)
        losses = rpn_losses | PredictorLoss(model.head)(rois)
        total = sum(loss for name, loss in losses.items() if name.startswith(loss_prefix))
        return torch.autograd.grad(total, weights, materialize_grads=True)

    rpn_gradients = compute_gradients("proposal")
    roi_gradients = compute_gradients("region")
    assert rpn_gradients[0].any() and roi_gradients[0].any()
    for rpn_scale, roi_scale in ((0, 0.75), (0.5, 0.001)):
        backbone_gradient = rpn_scale * rpn_gradients[0] + roi_scale * roi_gradients[0]
        expected = [backbone_gradient, rpn_gradients[1], roi_gradients[2]]
        assert_close(compute_gradients("", rpn_scale, roi_scale), expected, atol=1e-6, rtol=1e-3)


def test_dropout_applies_only_to_classifier_input(scenes):
    model = build_tiny_model(CLASSES, cosine=False)
    loader = ImageLoader(read_dataset(scenes, "test").samples, CLASSES, model.test_transform)
    batch = loader[[SampleRequest(0, 0, 1), SampleRequest(1, 0, 2)]]
    rois = model.extract_labeled_features(batch, 40)
    rois.features.fill_(1)
    classifier_inputs = []
    predict_logits = model.head.predict_logits

    def capture_input(features):
        classifier_inputs.append(features)
        return predict_logits(features)

    model.head.predict_logits = capture_input
    losses_with_dropout = PredictorLoss(model.head, dropout=0.8)(rois)
    losses_without_dropout = PredictorLoss(model.head)(rois)
    dropped_features = classifier_inputs[0]
    assert dropped_features.unique().tolist() == pytest.approx([0, 5])
    assert dropped_features.mean().item() == pytest.approx(1, abs=0.1)
    assert not torch.equal(dropped_features[0], dropped_features[1])
    assert torch.equal(losses_with_dropout["region_box"], losses_without_dropout["region_box"])


@torch.no_grad()
def test_calibration_matches_paper_formula_on_torchvision_resnet(classifier):
    network, path = classifier
    image = create_noise_image(0, (150, 100))
    boxes = [[0, 0, 150, 100], [20, 30, 70, 60], [90, 5, 140, 90]]
    pixels = torchvision.transforms.functional.to_tensor(image)
    pixels = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(pixels)
    features = torch.nn.Sequential(*list(network.children())[:-2])(pixels[None])
    pooled = torchvision.ops.roi_align(
        features, [torch.tensor(boxes).float()], 1, 1 / 32, aligned=True
    )
    logits = network.fc(pooled.flatten(1))

    calibration = build_calibration(str(path), ["cow"])
    assert_close(
        calibration.embed_boxes(image, np.array(boxes), torch.float32), logits, atol=1e-4, rtol=0
    )
    calibration.prototypes[0] = logits[0]
    detections = make_detections(
        ("dog", 0.4, boxes[0]), ("cow", 0.3, boxes[1]), ("cow", 0.04, boxes[2])
    )
    (calibrated,) = calibration(image, [detections], torch.float32)
    expected = 0.15 + 0.5 * functional.cosine_similarity(logits[0], logits[1], dim=0).item()
    assert calibrated.labels == ["cow", "dog", "cow"]
    assert calibrated.scores.tolist() == pytest.approx([expected, 0.4, 0.04], abs=1e-5)


def test_finetuning_updates_res4_rpn_affine_layers_and_box_predictor(run):
    (base,) = run.glob("base/*/model.safetensors")
    before = read_stored(base, "model").groups["weights"]
    after = read_last_weights(run)
    changed = {
        name.removeprefix("backbone.").partition(".")[0]
        for name, base_tensor in before.items()
        if not torch.equal(base_tensor, after[name])
    }
    assert changed == {"res4", "proposals", "affine_rpn", "affine_rcnn", "head"}


def test_saved_model_reproduces_calibrated_test_detections(fsod_run, scenes):
    results, directory = read_results(fsod_run)
    assert results["protocol"]["calibration"].startswith("sha256:")
    assert results["last"]["uncalibrated"]["nAP50"] >= 0
    stored_detections = json.loads((directory / "detections.json").read_text())
    best = max(stored_detections, key=lambda entry: entry["score"])
    assert best["score"] > 0.4  # half of a cosine similarity near 1
    detector = Detector.load(directory, "cpu", "fp32")
    image_path = scenes / "VOC2007/JPEGImages" / best["image"]
    scores = [entry["score"] for entry in stored_detections if entry["image"] == best["image"]]
    assert detector.predict(image_path).scores.tolist() == pytest.approx(scores, abs=1e-5)
    assert len(detector.predict(image_path, threshold=0.4)) == sum(score >= 0.4 for score in scores)


def test_export_requires_flag_to_drop_calibration(fsdet, run, tmp_path):
    arguments = ["export", read_results(run)[1], "--to", "detectron2", "--out", tmp_path]
    assert "--uncalibrated" in fsdet(*arguments, code=1).err
    fsdet(*arguments, "--uncalibrated")
    assert not any("calibration" in name for name in torch.load(tmp_path / "model.pth")["model"])


def test_fsod_protocol_reuses_base_stage_and_has_only_novel_classes(fsod_run):
    results, directory = read_results(fsod_run)
    assert len(list(fsod_run.glob("base/*"))) == 1
    assert list(Detector.load(directory).classes) == results["protocol"]["novel_classes"]
    assert results["last"]["nAP50"] >= 0 and results["last"]["bAP50"] is None


def test_sweep_stores_calibration_network_once(fsdet, build_arguments, run, tmp_path):
    shutil.copytree(run / "base", tmp_path / "base")
    fsdet("sweep", *build_arguments(tmp_path, "seed=1,0")[1:])
    assert len(list(tmp_path.glob("shared/*.safetensors"))) == 1
    single_directory = read_results(run)[1]
    swept_directory = tmp_path / single_directory.name
    weights = read_stored(swept_directory / "model.safetensors", "model").groups["weights"]
    assert [name for name in weights if "calibration" in name] == ["calibration.prototypes"]
    expected = load_model(single_directory)[0].state_dict()
    assert_close(load_model(swept_directory)[0].state_dict(), expected, atol=0, rtol=0)


def test_resumed_run_has_identical_weights(fsdet, build_arguments, run, tmp_path):
    output = shutil.copytree(run, tmp_path / "output")
    for name in ("results.json", "step_0000008.safetensors"):
        (output / read_results(run)[1].name / name).unlink()
    assert "going on from step 4" in fsdet(*build_arguments(output)).err
    assert_same_weights(run, output)


def test_two_ranks_match_single_rank_weights(fsdet, build_arguments, run, tmp_path):
    fsdet(*build_arguments(tmp_path, "--num-gpus", "2"))
    assert_same_weights(run, tmp_path, tolerance=1e-3)


def test_invalid_calibration_weights_fail_before_training(fsdet, build_arguments, tmp_path):
    torch.save({"conv1.weight": torch.zeros(1)}, tmp_path / "other.pth")
    captured = fsdet(
        *build_arguments(tmp_path, f"finetune.calibration={tmp_path / 'other.pth'}"), code=1
    )
    assert "no ImageNet classifier" in captured.err and not (tmp_path / "base").exists()
