"""Converting other frameworks' checkpoints, without detectron2 installed."""

import pickle
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, strategies
from torch.testing import assert_close

from fsdet import Detector
from fsdet.config.detectron2_yaml import read_settings
from fsdet.config.parsing import unflatten
from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.detectron2.settings import (
    build_detectron2_settings,
    parse_model_config,
)
from fsdet.detectors.faster_rcnn.initialization import build_detector
from fsdet.engine.runtime import Runtime
from fsdet.interop.detectron2.conversion import to_detectron2_name
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import save_model
from fsdet.utils.errors import UserError
from helpers import build_tiny_model, build_train_arguments, create_noise_image
from reference import perturb_weights

RUNTIME = Runtime(torch.device("cpu"))
CLASSES = ["cat", "café", "no"]
BASE_CONFIG = (
    'MODEL:\n  RESNETS: {DEPTH: 101, STEM_OUT_CHANNELS: 8}\n  ROI_HEADS: {NAME: "Res5ROIHeads"}\n'
)
CONFIG = """_BASE_: "../base.yaml"
MODEL:
  RESNETS: {DEPTH: 50}
  RPN: {POST_NMS_TOPK_TEST: 20}
  ANCHOR_GENERATOR: {SIZES: [[32, 64]]}
INPUT:
  MIN_SIZE_TRAIN: (96, 128)
  MIN_SIZE_TEST: 128
"""


def get_detectron2_weights(model):
    weights = {
        to_detectron2_name(name): tensor
        for name, tensor in model.state_dict().items()
        if name != "head.cosine"
    }
    return weights | {"proposal_generator.anchor_generator.cell_anchors.0": torch.zeros(6, 4)}


@pytest.fixture
def model():
    return perturb_weights(build_tiny_model(CLASSES, cosine=False, depth=50))


@pytest.fixture
def convert(fsdet, tmp_path):
    def run_convert(weights, config=CONFIG, classes="cat, café,no", code=0, encoding="utf-8"):
        (tmp_path / "voc").mkdir(exist_ok=True)
        (tmp_path / "base.yaml").write_text(BASE_CONFIG)
        (tmp_path / "voc/config.yaml").write_bytes(config.encode(encoding))
        if isinstance(weights, bytes):
            (tmp_path / "weights").write_bytes(weights)
        else:
            torch.save({"model": weights, "iteration": 7}, tmp_path / "weights")
        argv = [
            tmp_path / "weights",
            "--config",
            tmp_path / "voc/config.yaml",
            "--classes",
            classes,
        ]
        stderr = fsdet("convert", *argv, "--out", tmp_path / "out", code=code).err
        return stderr if code else load_model(tmp_path / "out")[0]

    return run_convert


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("is_pickle", [False, True])
def test_checkpoint_converts_with_inherited_config(convert, model, is_pickle, encoding):
    weights = get_detectron2_weights(model)
    if is_pickle:
        arrays = {name: tensor.numpy() for name, tensor in weights.items()}
        weights = pickle.dumps({"model": arrays, "__author__": ""})  # the model zoo's format
    converted = convert(weights, CONFIG.replace("\n", "\r\n"), encoding=encoding)
    assert_close(converted.state_dict(), model.state_dict(), atol=0, rtol=0)
    config = converted.architecture
    assert (config.depth, config.width, config.pooled_size) == (50, 8, 14)
    assert config.train_sizes == [96, 128]
    assert set(Detector(converted, RUNTIME).predict(create_noise_image()).labels) == set(CLASSES)


@pytest.mark.parametrize("decoupled", [True, False])
def test_defrcn_pooler_resolution_defaults_to_7(convert, decoupled):
    model = perturb_weights(build_tiny_model(CLASSES, cosine=False, depth=50, affine=True))
    config = CONFIG.replace("RPN: {", f"RPN: {{ENABLE_DECOUPLE: {decoupled}, ")
    converted = convert(get_detectron2_weights(model), config)
    assert converted.architecture.pooled_size == 7
    assert torch.equal(converted.affine_rcnn.bias, model.affine_rcnn.bias)
    assert converted.affine_rpn.bias.any() == decoupled


def test_tfa_cosine_classifier_requires_matching_config(convert, model):
    weights = get_detectron2_weights(model)
    del weights["roi_heads.box_predictor.cls_score.bias"]
    assert "OUTPUT_LAYER" in convert(weights, code=1)
    config = CONFIG.replace("  RPN:", "  ROI_HEADS: {OUTPUT_LAYER: CosineSimOutputLayers}\n  RPN:")
    head = convert(weights, config).head
    assert head.cosine.all()
    assert_close(head.cls_score.weight.norm(dim=1), torch.ones(4), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("DEPTH: 50", "DEPTH: 101", "missing"),
        ("DEPTH: 50", "DEPTH: 51", "unsupported ResNet"),
        ("DEPTH: 50", "DEPTH: fifty", "DEPTH: fifty"),
        ("DEPTH: 50", "DEPTH: 50, STRIDE_IN_1X1: false", "STRIDE_IN_1X1"),
        ("DEPTH: 50", "DEPTH: 50, RES5_DILATION: 2", "RES5_DILATION"),
        ("DEPTH: 50", "DEPTH: 50, NORM: GN", "NORM"),
        ("[[32, 64]]", "[[32]]", "of another shape"),
        ("[[32, 64]]", "[[32], [64]]", "unsupported MODEL.ANCHOR_GENERATOR"),
        ("[[32, 64]]", "[[32, 64]], OFFSET: 0.5", "OFFSET"),
        ("  RPN:", "  PIXEL_STD: [57.375, 57.12, 58.395]\n  RPN:", "PIXEL_STD"),
        ("  RPN:", "  ROI_BOX_HEAD: {POOLER_TYPE: ROIAlign}\n  RPN:", "ROIAlignV2"),
        ("RPN: {", "RPN: {ENABLE_DECOUPLE: True, ", "no affine_rpn"),
        ("../base.yaml", "missing.yaml", "does not exist"),
        ("../base.yaml", "config.yaml", "its own _BASE_"),
        ("128\n", '!!python/object/apply:eval ["1"]\n', "not plain YAML"),
        ("(96, 128)", f"[&a [1], {'*a, ' * 17}]", "aliases"),
        (CONFIG, "fold: 1", "no MODEL section"),
    ],
)
def test_unsupported_config_is_rejected(convert, model, tmp_path, old, new, expected_message):
    assert expected_message in convert(
        get_detectron2_weights(model), CONFIG.replace(old, new), code=1
    )
    assert not (tmp_path / "out").exists()


def test_invalid_classes_and_tensors_are_rejected(convert, model):
    weights = get_detectron2_weights(model)
    assert "3 classes, but got 2" in convert(weights, classes="a,b", code=1)
    assert "'a'" in convert(weights, classes="a,b,a", code=1)
    assert "1 unknown" in convert(weights | {"extra.weight": torch.zeros(1)}, code=1)
    without_predictor = {name: value for name, value in weights.items() if "predictor" not in name}
    assert "model_final.pth" in convert(without_predictor, code=1)


def test_trained_model_is_not_overwritten(convert, model, tmp_path):
    save_model(tmp_path / "out/model.safetensors", model, {"step": 1})
    assert "--overwrite" in convert(get_detectron2_weights(model), code=1)


def test_msra_pickle_converts_to_pretrained_weights(convert, fsdet, model, scenes, tmp_path):
    layers = {"shortcut": "1", "conv1": "2a", "conv2": "2b", "conv3": "2c"}
    suffixes = {"weight": "w", "norm.weight": "bn_gamma", "norm.bias": "bn_beta"}
    blobs = {}
    for name, tensor in model.resnet.state_dict().items():
        stage, block, layer, rest = name.replace("stem.", "stem.0.").split(".", 3)
        prefix = "conv1" if stage == "stem" else f"{stage}_{block}_branch{layers[layer]}"
        blobs[f"{prefix}_{suffixes.get(rest, rest.replace('norm.', 'bn_'))}"] = tensor.numpy()
    assert len(Detector(convert(pickle.dumps(blobs)), RUNTIME).predict(create_noise_image()))
    initialized = build_detector(
        model.architecture, ["x"], str(tmp_path / "out"), cosine=True, seed=1
    )
    assert_close(initialized.resnet.state_dict(), model.resnet.state_dict(), atol=0, rtol=0)
    argv = build_train_arguments(scenes, tmp_path / "run", f"base.weights={tmp_path / 'out'}")
    assert "model.pretrained" in fsdet(*argv, code=1).err


def test_unconverted_checkpoint_error_suggests_convert(model, tmp_path):
    torch.save({"model": get_detectron2_weights(model)}, tmp_path / "model_final.pth")
    with pytest.raises(UserError, match="fsdet convert"):
        Detector.load(tmp_path / "model_final.pth")


@given(
    strategies.sampled_from([10, 34, 101]),
    strategies.sampled_from(["msra", "torchvision"]),
    strategies.booleans(),
    strategies.integers(1, 20),
    strategies.floats(0, 0.9),
)
def test_model_config_round_trips_through_yaml(depth, convention, pyramid, size, threshold):
    architecture = FasterRCNNConfig(
        depth=depth, convention=convention, pooled_size=size, score_threshold=threshold
    )
    if pyramid:
        architecture = replace(architecture, pyramid=True, engine="detectron2")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "config.yaml")
        path.write_text(yaml.safe_dump(unflatten(build_detectron2_settings(architecture, 3))))
        assert parse_model_config(read_settings(path), path, affine=False) == architecture


def test_export_round_trips_and_overwrites_only_unmodified_files(fsdet, finished, tmp_path):
    (source,) = finished.glob("tiny*/model.safetensors")
    model, output_directory = load_model(source)[0], tmp_path / "导出"
    for _ in range(2):
        fsdet("export", source, "--to", "detectron2", "--out", output_directory)
    argv = [output_directory / "model.pth", "--config", output_directory / "config.yaml"]
    argv += ["--classes", ",".join(model.classes)]
    fsdet("convert", *argv, "--out", tmp_path / "back.safetensors")
    expected = Detector.load(source).predict(create_noise_image(), 0.01)
    actual = Detector.load(tmp_path / "back.safetensors").predict(create_noise_image(), 0.01)
    assert len(expected) and actual.labels == expected.labels
    assert (actual.boxes == expected.boxes).all()
    (output_directory / "classes.json").write_text("edited")
    assert (
        "--overwrite"
        in fsdet("export", source, "--to", "detectron2", "--out", output_directory, code=1).err
    )


def test_missing_detectron2_error_suggests_installation(fsdet, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "detectron2.config", None)
    argv = build_train_arguments(scenes, tmp_path, "model.engine=detectron2")
    assert "environment.yml" in fsdet(*argv, code=1).err
