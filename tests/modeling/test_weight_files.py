import argparse
import json
import os
import pickle
import tarfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchvision.transforms.functional import normalize

from fsdet.detectors.faster_rcnn.config import FasterRCNNConfig
from fsdet.detectors.faster_rcnn.initialization import build_detector
from fsdet.modeling import pretrained
from fsdet.modeling.legacy_checkpoint import read_tensors
from fsdet.modeling.loading import load_model
from fsdet.modeling.serialization import save_model
from fsdet.structures.image_list import ImageList
from fsdet.utils.errors import UserError
from helpers import build_tiny_model, create_noise_image

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
WRITERS = {
    "zip": torch.save,
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "pickle2": lambda content, path: path.write_bytes(pickle.dumps(content, protocol=2)),
    "pickle4": lambda content, path: path.write_bytes(pickle.dumps(content, protocol=4)),
    "pickle5": lambda content, path: path.write_bytes(pickle.dumps(content, protocol=5)),
}


class MkdirOnLoad:
    """Creates the directory `path` if an unpickler executes its constructor."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("writer", WRITERS)
def test_legacy_files_load_tensors_without_executing_code(tmp_path, writer):
    weights = OrderedDict(array=VALUES, fortran=np.asfortranarray(VALUES))
    if not writer.startswith("pickle"):
        weights["module.tensor"] = torch.nn.Parameter(torch.tensor(VALUES))
    content = {
        "config": argparse.Namespace(rate=0.1, names={"a"}),
        "best": np.float64(0.5),
        "objects": np.array([MkdirOnLoad(tmp_path / "ran")]),
        "callable": MkdirOnLoad(tmp_path / "ran"),
        "model": weights,
    }
    WRITERS[writer](content, tmp_path / "old.pth")
    expected = {name.removeprefix("module."): torch.tensor(VALUES) for name in weights}
    assert_close(read_tensors(tmp_path / "old.pth"), expected)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("depth", [18, 50])
@pytest.mark.parametrize("writer", [torch.save, save_file], ids=["torchvision", "timm"])
def test_imagenet_features_match_torchvision(tmp_path, depth, writer):
    torch.manual_seed(0)
    reference = torchvision.models.get_model(f"resnet{depth}")
    image = torch.tensor(np.asarray(create_noise_image(size=(75, 50))))
    pixels = normalize(image.permute(2, 0, 1) / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        reference(torch.randn(2, 3, 64, 64))  # moves the running statistics off the identity
        expected = torch.nn.Sequential(*list(reference.eval().children())[:-2])(pixels[None])
    writer(reference.state_dict(), tmp_path / "weights")
    model = build_detector(
        FasterRCNNConfig(depth=depth), ["a"], str(tmp_path / "weights"), cosine=True, seed=0
    )
    images = ImageList.from_images([create_noise_image(size=(75, 50))])
    (res4,) = images.unpad_features(model.backbone(images, torch.float32)["res4"], 16)
    features = model.regions.res5(res4)
    assert_close(features, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: torchvision.models.resnet34().state_dict(), "unknown"),
        (lambda: {"conv1.weight": torch.zeros(1)}, "missing"),
        (lambda: {"stem.conv1.weight": torch.zeros(1)}, "match no ImageNet"),
        (lambda: {"epoch": 3}, "no named tensors"),
    ],
)
def test_mismatched_weights_are_rejected(tmp_path, content, cause):
    torch.save(content(), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=rf"weights\.pth.*{cause}"):
        build_detector(
            FasterRCNNConfig(depth=18), ["a"], str(tmp_path / "weights.pth"), cosine=True, seed=0
        )


def test_tar_format_error_names_remedy(tmp_path):
    with tarfile.open(tmp_path / "resnet101.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    with pytest.raises(UserError, match=r"tar archive.*torchvision/resnet101"):
        read_tensors(tmp_path / "resnet101.pth")


def test_model_round_trips_through_file(tmp_path):
    model = build_tiny_model(["café", "猫 [1]"], cosine=False, convention="torchvision")
    save_model(tmp_path / "model.safetensors", model, {"step": 3})
    loaded, stored = load_model(tmp_path)
    assert (loaded.classes, loaded.architecture) == (model.classes, model.architecture)
    assert stored.description["training"] == {"step": 3}
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 99}, "Upgrade"),
        ({"format": "x"}, "not an fsdet"),
        ({"classes": ["a"]}, "shape"),
    ],
)
def test_incompatible_header_is_rejected(tmp_path, change, cause):
    path = tmp_path / "model.safetensors"
    save_model(path, build_tiny_model(["a", "b"]), {})
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fsdet"]) | change
    save_file(load_file(path), tmp_path / "other", {"fsdet": json.dumps(header)})
    with pytest.raises(UserError, match=cause):
        load_model(tmp_path / "other")


def test_download_error_names_url(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(pretrained, "MSRA_URL", f"{tmp_path.as_uri()}/{{}}.pkl")
    with pytest.raises(UserError, match=r"fetch it from file:\S+/R-101.pkl, and give the file"):
        pretrained.locate_weights("msra/R-101")
