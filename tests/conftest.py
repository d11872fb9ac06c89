import copy
import importlib.util
import os
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from fsdet.cli.main import main
from fsdet.config.composition import compose_config
from fsdet.config.parsing import BUNDLED
from fsdet.data.synthetic import write_scenes
from fsdet.utils.process import configure_process
from helpers import build_train_arguments

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

configure_process()  # as the command does

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


def skip_or_fail(reason):
    """Users may lack the real data or a reference. CI may not."""
    (pytest.fail if os.environ.get("FSDET_NO_SKIPS") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def cache_bundled_configs():
    """Hydra takes 0.3 seconds to compose a config, and no test changes the bundled files."""
    compositions = {}

    def compose_once(content, directory, *groups):
        if directory != BUNDLED:
            return compose_config(content, directory, *groups)
        key = repr((content, groups))
        if key not in compositions:
            compositions[key] = compose_config(content, directory, *groups)
        return copy.deepcopy(compositions[key])

    with patch("fsdet.config.loader.compose_config", compose_once):
        yield


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        skip_or_fail("needs the real data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def unpacked(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("unpacked")

    def unpack(name):
        if not (root / name).exists():
            with tarfile.open(shared / f"{name}.tar.xz") as archive:
                archive.extractall(root / name, filter="data")
        return root / name

    return unpack


@pytest.fixture(scope="session")
def tiny_sam2(tmp_path_factory):
    """The directory of a SAM 2 with seeded weights, for images of 128 pixels."""
    from transformers import Sam2Config, Sam2Model

    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "image_size": [128, 128],
        "blocks_per_stage": [1, 1, 1, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "num_attention_heads_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
    }
    vision = {
        "backbone_config": backbone,
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
        "fpn_hidden_size": 32,
    }
    config = Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    directory = tmp_path_factory.mktemp("sam2")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        Sam2Model(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def detectron2():
    if importlib.util.find_spec("detectron2") is None:
        skip_or_fail("needs detectron2, which environment.yml installs")


@pytest.fixture(scope="session")
def onnxruntime():
    if importlib.util.find_spec("onnxruntime") is None:
        skip_or_fail("needs onnxruntime, which has no build for Python 3.15")
    return importlib.import_module("onnxruntime")


@pytest.fixture(scope="session")
def chromium():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    return path or skip_or_fail("needs chromium or google-chrome on PATH")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "场景 [a=1]"
    write_scenes(root / "VOC2007", trainval=100, test=21)
    return root


@pytest.fixture(scope="session")
def finished(scenes, tmp_path_factory):
    """The output directory of one unbroken quick run. Tests that change it work on a copy."""
    output = tmp_path_factory.mktemp("finished")
    assert main(build_train_arguments(scenes, output)) == 0
    return output


@pytest.fixture
def fsdet(capsys):
    """Run a command in this process, check its exit code, and give what it printed."""

    def run(*arguments, code=0):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit_code == code, printed.err
        return printed

    return run
