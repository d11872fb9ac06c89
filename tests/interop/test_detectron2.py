"""Exporting models to detectron2 and importing them, with detectron2 installed."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fsdet import Detector
from fsdet.config.detectron2_yaml import read_settings
from fsdet.config.loader import load_config
from fsdet.data.folds import VOC_CLASSES
from fsdet.data.formats.dataset import read_dataset
from fsdet.data.image_io import read_image
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.data.synthetic import SCENE_CLASSES
from fsdet.detectors.faster_rcnn.detectron2.settings import parse_model_config
from fsdet.detectors.faster_rcnn.model import FasterRCNN
from fsdet.evaluation.metrics import evaluate_detections
from fsdet.interop.detectron2.conversion import to_detectron2_name
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import save_model
from fsdet.structures.detections import Detections
from helpers import (
    assert_same_weights,
    build_tiny_model,
    build_train_arguments,
    read_last_weights,
    read_results,
)
from reference import assert_same_detections, assert_same_training, perturb_weights

pytestmark = [pytest.mark.detectron2, pytest.mark.usefixtures("detectron2")]

FPN_SETTINGS = {"engine": "detectron2", "pyramid": True, "anchor_sizes": [16, 32, 64, 128, 256]}


@pytest.fixture(scope="module")
def samples(shared):
    return read_dataset(shared / "voc-sample", "test").samples


def build_detectron2_predictor(config_file, *overrides):
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor

    config = get_cfg()
    config.merge_from_file(str(config_file))
    config.merge_from_list(["MODEL.DEVICE", "cpu", *overrides])
    return DefaultPredictor(config)


def assert_predictions_match(model_path, predictor, samples):
    detector = Detector.load(model_path, "cpu", "fp32")
    for sample in samples[:2]:
        expected = predictor(np.asarray(read_image(sample.path))[..., ::-1])["instances"]
        assert_same_detections(detector.predict(sample.path), expected, detector.classes)


def export_and_load(fsdet, model, directory):
    save_model(directory / "model.safetensors", model, {})
    fsdet("export", directory, "--to", "detectron2", "--out", directory / "out")
    if (directory / "out/fsdet_layers.py").exists():
        runpy.run_path(directory / "out/fsdet_layers.py")
    return build_detectron2_predictor(directory / "out/config.yaml")


@pytest.mark.parametrize(
    ("overrides", "is_builtin"),
    [
        ({"depth": 50, "cosine": False}, True),
        ({"depth": 50, "cosine": False, "convention": "torchvision", "pooled_size": 14}, True),
        ({"depth": 50, "cosine": False, **FPN_SETTINGS}, True),
        ({"depth": 50, "cosine": True, **FPN_SETTINGS}, False),
        ({"depth": 50, "cosine": False, "affine": True}, False),
        ({"depth": 34, "cosine": True, "convention": "torchvision"}, False),
    ],
)
def test_export_gives_same_detections_in_detectron2(
    fsdet, samples, tmp_path, overrides, is_builtin
):
    model = perturb_weights(build_tiny_model(VOC_CLASSES[:4], **overrides))
    assert_predictions_match(tmp_path, export_and_load(fsdet, model, tmp_path), samples)
    assert (tmp_path / "out/fsdet_layers.py").exists() != is_builtin


@pytest.mark.parametrize(
    "name",
    ["PascalVOC-Detection/faster_rcnn_R_50_C4", "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x"],
)
def test_checkpoint_saved_by_detectron2_converts(fsdet, samples, tmp_path, name):
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.model_zoo import get_config_file

    config = tmp_path / "config.yaml"
    config.write_text(
        f"_BASE_: {get_config_file(name + '.yaml')}\nVERSION: 2\n"
        "INPUT: {MIN_SIZE_TEST: 160}\nMODEL:\n"
        "  WEIGHTS: ''\n  ROI_HEADS: {NUM_CLASSES: 3}\n  RPN: {POST_NMS_TOPK_TEST: 20}\n"
    )
    predictor = build_detectron2_predictor(config)
    seeded = build_tiny_model("abc", False, depth=50, width=64, anchor_sizes=[32] * 5)
    state = perturb_weights(seeded).state_dict()
    weights = {to_detectron2_name(name): tensor for name, tensor in state.items()}
    predictor.model.load_state_dict(weights, strict=False)
    DetectionCheckpointer(predictor.model, str(tmp_path)).save("model_final", iteration=5)
    (tmp_path / "dumped.yaml").write_text(predictor.cfg.dump())
    for config_path in (config, tmp_path / "dumped.yaml"):
        argv = [tmp_path / "model_final.pth", "--config", config_path, "--classes", "a,b,c"]
        fsdet("convert", *argv, "--out", tmp_path / "model")
        assert_predictions_match(tmp_path / "model", predictor, samples)


def test_d2_r101_fpn_matches_model_zoo_config(tmp_path):
    from detectron2.model_zoo import get_config_file

    path = tmp_path.joinpath(get_config_file("COCO-Detection/faster_rcnn_R_101_FPN_3x.yaml"))
    expected = parse_model_config(read_settings(path), path, affine=False)
    actual = load_config("split1_5shot", ["model=d2_r101_fpn"]).model
    assert actual == replace(expected, train_sizes=actual.train_sizes)


def test_fpn_training_matches_detectron2(fsdet, samples, tmp_path, monkeypatch):
    model = perturb_weights(build_tiny_model(VOC_CLASSES, cosine=False, depth=50, **FPN_SETTINGS))
    reference_model = export_and_load(fsdet, model, tmp_path).model
    model.freeze_through("res2")
    batch = ImageLoader(samples, VOC_CLASSES, model.test_transform)[[SampleRequest(0, 0, 3)]]
    assert_same_training(model, reference_model, batch, monkeypatch)


def test_affine_layer_training_matches_detectron2(fsdet, samples, tmp_path, monkeypatch):
    model = perturb_weights(build_tiny_model(VOC_CLASSES, cosine=False, depth=50, affine=True))
    reference_model = export_and_load(fsdet, model, tmp_path).model
    model.freeze_through("res2")
    batch = ImageLoader(samples, VOC_CLASSES, model.test_transform)[[SampleRequest(0, 0, 3)]]
    assert_same_training(model, reference_model, batch, monkeypatch)


@pytest.mark.parametrize("depth", [18, 50])
def test_engines_give_same_losses_with_same_weights(scenes, depth):
    model = perturb_weights(build_tiny_model(list(SCENE_CLASSES), depth=depth))
    reference_model = FasterRCNN(
        replace(model.architecture, engine="detectron2"), model.classes, cosine=True
    )
    reference_model.load_state_dict(model.state_dict())
    images = ImageLoader(
        read_dataset(scenes, "test").samples, model.classes, model.build_train_transform(True, 0.1)
    )
    batch = images[[SampleRequest(index, index, index) for index in range(3)]]
    assert_close(
        reference_model.compute_losses(batch), model.compute_losses(batch), atol=1e-4, rtol=1e-4
    )
    reference_model.precision = torch.bfloat16
    assert reference_model.extract_features(batch).features.dtype == torch.bfloat16


def test_c4_run_with_detectron2_engine_matches_native_engine(fsdet, scenes, finished, tmp_path):
    (base,) = finished.glob("base/*")
    fsdet(
        *build_train_arguments(scenes, tmp_path, "model.engine=detectron2", f"base.weights={base}")
    )
    assert load_model(read_results(tmp_path)[1])[0].architecture.engine == "detectron2"
    assert_same_weights(finished, tmp_path, tolerance=1e-3)


@pytest.mark.parametrize("recipe", ["tfa", "defrcn"])
def test_fpn_trains_both_stages_on_two_ranks(fsdet, scenes, tmp_path, recipe):
    overrides = [f"model.{key}={value}" for key, value in FPN_SETTINGS.items()]
    overrides += [f"recipe={recipe}", "base.steps=2", "finetune.steps=2", "precision=auto"]
    fsdet(*build_train_arguments(scenes, tmp_path, *overrides, "--num-gpus", 2))
    assert read_last_weights(tmp_path)["regions.box_head.fc2.weight"].isfinite().all()


def test_tfa_checkpoints_load_without_conversion(fsdet, scenes, tmp_path):
    overrides = ["recipe=tfa", *(f"model.{key}={value}" for key, value in FPN_SETTINGS.items())]
    model_config = load_config("demo", overrides).model
    for class_count in (15, 20):
        is_cosine = class_count == 20  # as after TFA's fine-tuning
        model = build_tiny_model(list(SCENE_CLASSES)[:class_count], is_cosine, **vars(model_config))
        state = model.state_dict()
        del state["head.cosine"]
        if is_cosine:
            del state["head.cls_score.bias"]
        weights = {to_detectron2_name(name): tensor for name, tensor in state.items()}
        torch.save({"model": weights}, tmp_path / f"{class_count}.pth")

    fsdet(
        *build_train_arguments(scenes, tmp_path, *overrides, f"base.weights={tmp_path / '15.pth'}")
    )
    name = "backbone.fpn_lateral3.weight"
    assert torch.equal(read_last_weights(tmp_path)[name], weights[name])
    argv, finetuned_path = build_train_arguments(scenes, tmp_path, *overrides), tmp_path / "20.pth"
    assert "Novel AP50" in fsdet(*argv, "--eval-only", f"weights={finetuned_path}").out
    assert "20 classes" in fsdet(*argv, f"base.weights={finetuned_path}", code=1).err


@pytest.mark.parametrize(("metric", "year"), [("voc07", 2007), ("voc12", 2012)])
def test_ap50_matches_detectron2_evaluator(shared, samples, metric, year):
    from detectron2.data.datasets import register_pascal_voc
    from detectron2.evaluation import PascalVOCDetectionEvaluator
    from detectron2.structures import Boxes, Instances

    register_pascal_voc(metric, str(shared / "voc-sample/VOC2007"), "test", year)
    evaluator = PascalVOCDetectionEvaluator(metric)
    evaluator.reset()
    generator, all_detections = np.random.default_rng(0), []
    # The evaluator rounds boxes and breaks ties arbitrarily, so use rounded boxes and no ties.
    scores = {name: iter(generator.permutation(1000) / 1000) for name in VOC_CLASSES}
    for sample in samples:
        boxes = np.repeat(sample.boxes, 2, axis=0)
        boxes += generator.normal(0, 0.12, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        labels = np.repeat(sample.labels, 2).tolist()
        box_scores = np.array([next(scores[name]) for name in labels])
        detections = Detections(boxes.round(1), box_scores, labels)
        instances = Instances(
            (sample.height, sample.width),
            pred_boxes=Boxes(torch.tensor(detections.boxes)),
            scores=torch.tensor(detections.scores),
            pred_classes=torch.tensor([VOC_CLASSES.index(name) for name in labels]),
        )
        evaluator.process([{"image_id": sample.path.stem}], [{"instances": instances}])
        all_detections.append(detections)
    expected = evaluator.evaluate()["bbox"]["AP50"]
    assert 20 < expected < 90
    actual = evaluate_detections(samples, all_detections, VOC_CLASSES, metric).compute_mean()
    assert actual == pytest.approx(expected, abs=1e-6)
