"""`fsdet episodes`, on synthetic images and a tiny backbone."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fsdet.engine.updater import Updater
from fsdet.episodic import Classifier, Segmenter, evaluate
from fsdet.episodic.backbones import FrozenBackbone
from fsdet.episodic.masks import IGNORE_INDEX, get_mask_value
from fsdet.episodic.pascal import PascalDirectory, build_sampler
from fsdet.episodic.prototypical_network import PrototypicalNetwork
from fsdet.modeling.serialization import read_stored, save_model
from fsdet.utils.errors import UserError
from helpers import build_tiny_model

CUSTOM_METHOD_SOURCE = """
import numpy as np, torch
from fsdet.episodic import Classifier

class MeanColor(Classifier):
    def embed(self, example):
        print("debug output")
        return torch.tensor(np.array(example.picture))[example.mask == 1].float().mean(dim=0)

    def forward(self, support, query):
        return -torch.cdist(query, support.mean(dim=2))
"""


def build_argv(voc_root, options):
    argv = ["episodes", voc_root]
    for name, value in options.items():
        argv += [f"--{name}", value]
    return argv


class ConstantClassifier(Classifier):
    def forward(self, support, query):
        return torch.eye(support.shape[1])[0].expand(*query.shape[:2], -1)


class UpperHalfSegmenter(Segmenter):
    def forward(self, support, query):
        assert not hasattr(query, "mask")
        logits = torch.zeros(64, 96, 1 + support[0].ways)
        logits[:32, :, 1] = logits[32:, :, 0] = 1
        return logits


def test_constant_classifier_has_chance_accuracy(voc_root, tiny_options):
    options = tiny_options | {"fold": 2, "ways": 4, "queries": 2, "episodes": 50}
    result = evaluate(voc_root, ConstantClassifier, **options)
    assert (result["accuracy"], result["episodes"]) == (25, 50)
    assert result["interval"] == pytest.approx(0)


@pytest.mark.parametrize("ways", [1, 2])
def test_miou_and_fb_iou_match_reference_pixel_counts(voc_root, tiny_options, ways):
    examples = PascalDirectory(voc_root).load_examples(3, "test")
    pixel_counts = {}
    for episode in build_sampler(examples, ways, 1, 1, episodes=30, seed=0):
        for index in episode.query:
            mask = np.asarray(Image.open(examples[index].mask_path))
            is_valid = mask != IGNORE_INDEX
            is_upper_half = np.indices(mask.shape)[0] < 32
            is_foreground = np.isin(mask, [get_mask_value(name) for name in episode.classes])
            mask_pairs = {
                "foreground": (is_upper_half, is_foreground),
                "background": (~is_upper_half, ~is_foreground),
            }
            for class_index, name in enumerate(episode.classes):
                prediction = is_upper_half & (class_index == 0)
                mask_pairs[name] = (prediction, mask == get_mask_value(name))
            for name, (prediction, target) in mask_pairs.items():
                intersection = (prediction & target)[is_valid].sum()
                union = (prediction | target)[is_valid].sum()
                pixel_counts[name] = pixel_counts.get(name, 0) + np.array([intersection, union])
    expected_ious = {
        name: 100 * intersection / union for name, (intersection, union) in pixel_counts.items()
    }
    expected_fb_iou = (expected_ious.pop("foreground") + expected_ious.pop("background")) / 2

    result = evaluate(voc_root, UpperHalfSegmenter, fold=3, ways=ways, episodes=30, **tiny_options)
    assert result["FB-IoU"] == pytest.approx(expected_fb_iou)
    assert result["mIoU"] == pytest.approx(np.mean([*expected_ious.values()]))
    per_class = result["per_fold"]["3"]["per_class"]
    actual_ious = {name: metrics["mIoU"] for name, metrics in per_class.items()}
    assert actual_ious == pytest.approx(expected_ious)


def test_prototypical_network_logits_are_scaled_squared_distances():
    support = torch.tensor([[[[2.0, 0], [0, 3]], [[-1, 0], [-5, 0]]]])
    logits = PrototypicalNetwork(2)(support, torch.tensor([[[4.0, 0]]]))
    assert logits.flatten().tolist() == pytest.approx([-5, -40])


@pytest.mark.parametrize(
    ("task", "method", "min_score"),
    [
        ("classification", "prototypes", 80),
        ("segmentation", "prototypes", 35),
        ("segmentation", "dense", 35),
    ],
)
def test_builtin_method_separates_solid_colors(
    fsdet, voc_root, tiny_options, task, method, min_score
):
    argv = build_argv(voc_root, tiny_options | {"task": task, "method": method, "episodes": 20})
    result = json.loads(fsdet(*argv, "--fold", "0,2", "--json").out)
    metric = "accuracy" if task == "classification" else "mIoU"
    assert result[metric] > min_score
    assert list(result["per_fold"]) == ["0", "2"]
    fold_scores = [metrics[metric] for metrics in result["per_fold"].values()]
    assert result[metric] == pytest.approx(np.mean(fold_scores))
    table = fsdet(*argv, "--fold", 2).out
    assert "diningtable" in table
    assert f"{result['per_fold']['2'][metric]:.1f}" in table


def test_custom_method_loads_from_file(fsdet, voc_root, tiny_options, tmp_path):
    path = tmp_path / "custom_method.py"
    path.write_text(CUSTOM_METHOD_SOURCE)
    argv = [*build_argv(voc_root, tiny_options | {"fold": 0, "episodes": 20}), "--json"]
    assert json.loads(fsdet(*argv, "--method", f"{path}:MeanColor").out)["accuracy"] == 100
    assert "does not define Color" in fsdet(*argv, "--method", f"{path}:Color", code=1).err


def test_backbone_runs_once_per_image(voc_root, tiny_options, tmp_path, monkeypatch):
    computed_paths = []
    compute_features = FrozenBackbone._compute_features

    def record_paths(backbone, paths, workers):
        computed_paths.extend(paths)
        return compute_features(backbone, paths, workers)

    monkeypatch.setattr(FrozenBackbone, "_compute_features", record_paths)
    options = tiny_options | {"cache": tmp_path, "episodes": 20}
    first_result = evaluate(voc_root, **options)
    evaluate(voc_root, task="segmentation", fold=0, **options)
    assert evaluate(voc_root, **options) == first_result
    assert len(computed_paths) == len(set(computed_paths)) == 40


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_training_resumes_exactly_and_ignores_novel_masks(
    voc_root, tiny_options, tmp_path, monkeypatch, task
):
    monkeypatch.setattr("fsdet.episodic.training.CHECKPOINT_PERIOD", 3)
    options = tiny_options | {"task": task, "fold": 0, "episodes": 5, "train_steps": 6}
    evaluate(voc_root, out=tmp_path / "uninterrupted", **options)

    # Erase fold 0's novel classes from the training masks.
    modified_root = shutil.copytree(voc_root, tmp_path / "data")
    for path in sorted(modified_root.rglob("*.png"))[:40]:
        mask = np.array(Image.open(path))
        Image.fromarray(np.where(mask <= 5, 0, mask)).save(path)
    save_checkpoint = Updater.save

    def save_and_fail(*arguments):
        save_checkpoint(*arguments)
        raise RuntimeError("simulated crash")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="simulated crash"):
        patch.setattr(Updater, "save", save_and_fail)
        evaluate(modified_root, out=tmp_path / "resumed", **options)
    evaluate(modified_root, out=tmp_path / "resumed", **options)

    def read_final_weights(run_name):
        path = next(tmp_path.glob(f"{run_name}/*/step_0000006.*"))
        return read_stored(path, "method").groups["weights"]

    expected = read_final_weights("uninterrupted")
    torch.testing.assert_close(read_final_weights("resumed"), expected, atol=0, rtol=0)
    assert expected["adapter.up.weight"].any()


def test_resnet_backbone_is_rejected_only_if_trained_on_novel_classes(
    voc_root, tiny_options, tmp_path
):
    path = tmp_path / "c4.safetensors"
    save_model(path, build_tiny_model(["bird"]), {})
    options = tiny_options | {"backbone": path, "episodes": 20}
    assert evaluate(voc_root, fold=1, **options)["accuracy"] > 40
    with pytest.raises(UserError, match="trained on bird"):
        evaluate(voc_root, fold=0, **options)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--fold", 4], "fold must be in [0, 3], got 4"),
        (["--ways", 6], "5 classes"),
        (["--ways", 1], "ways must be at least 2"),
        (["--shots", 4], "aeroplane has 4"),
        (["--task", "detection"], "classification or segmentation"),
        (["--task", "classification", "--method", "dense"], "not a method for classification"),
        (["--backbone", "dino"], "dinov2_small"),
        (["--split", "train", "--train-steps", 1], "requires the test split"),
    ],
)
def test_invalid_option_is_reported(fsdet, voc_root, argv, message):
    assert message in fsdet("episodes", voc_root, *argv, code=1).err


def test_wrong_logit_shape_is_rejected(voc_root, tiny_options):
    class WrongShapeSegmenter(Segmenter):
        def forward(self, support, query):
            return torch.zeros(8, 8)

    with pytest.raises(UserError, match=r"expected \[any, any, 2\]"):
        evaluate(voc_root, WrongShapeSegmenter, fold=0, **tiny_options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("task", "metric"), [("classification", "accuracy"), ("segmentation", "mIoU")]
)
def test_cuda_metric_matches_cpu(voc_root, tiny_options, tmp_path, task, metric):
    options = tiny_options | {"task": task, "fold": 0, "episodes": 50, "train_steps": 2}
    cpu_result = evaluate(voc_root, **options | {"device": "cpu", "out": tmp_path / "cpu"})
    cuda_result = evaluate(voc_root, **options | {"device": "cuda", "out": tmp_path / "cuda"})
    assert cpu_result[metric] == pytest.approx(cuda_result[metric], abs=2)
