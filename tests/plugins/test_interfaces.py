"""Recipes, readers, entry points and timm's backbones."""

import pickle
import shutil
import sys

import pytest
import torch

from fsdet import UserError
from fsdet.config.loader import load_config
from fsdet.data.formats.dataset import read_dataset
from fsdet.experiments.splits import load_splits
from fsdet.modeling.backbones.build import BackboneAdapter, build_backbone
from fsdet.modeling.serialization import read_stored
from fsdet.structures.image_list import ImageList
from fsdet.utils import plugins
from helpers import (
    build_tiny_model,
    build_train_arguments,
    create_noise_image,
    read_last_weights,
    read_results,
)

RECIPE = """
from dataclasses import dataclass, replace
from fsdet.plugins import FasterRCNNFinetuneConfig, FasterRCNNFinetuneRecipe

@dataclass
class TwoStepConfig(FasterRCNNFinetuneConfig):
    module: str = "regions"

class TwoStep(FasterRCNNFinetuneRecipe):
    config_type = TwoStepConfig

    def build_stages(self, model, data, runtime):
        (first,) = super().build_stages(model, data, runtime)
        yield replace(first, name="head")
        model.get_submodule(self.config.module).requires_grad_(True)
        yield self.build_end_to_end_stage(model, data, runtime)
"""
READER = """
from dataclasses import dataclass
from fsdet.plugins import Annotation, DatasetReader, Entry, Shape

@dataclass
class Settings:
    suffix: str = ".boxes"

class Reader(DatasetReader):
    config_type = Settings

    def can_read(self, path):
        return path.suffix == self.config.suffix

    def read_entries(self, path):
        rows = [line.split() for line in path.read_text().splitlines()]
        shapes = [Shape(label, [*map(float, corners)]) for label, *corners in rows]
        yield Entry(path, path.stem, lambda: Annotation(shapes))
"""
LOSS = "from fsdet.plugins import RoILoss\nclass Loss(RoILoss): ...\n"


def test_recipe_unfreezes_any_module_in_a_second_stage(fsdet, finished, scenes, tmp_path):
    (path := tmp_path / "mine.py").write_text(RECIPE)
    (base,) = finished.glob("base/*/model.safetensors")
    overrides = [f"recipe={path}:TwoStep", "finetune.module=backbone.res2", f"base.weights={base}"]
    fsdet(*build_train_arguments(scenes, tmp_path / "out", *overrides))
    results, directory = read_results(tmp_path / "out")
    assert results["protocol"]["recipe"] == "TwoStep" and not (directory / "head").exists()
    before, after = (
        read_stored(base, "model").groups["weights"],
        read_last_weights(tmp_path / "out"),
    )
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert {name[:13] for name in changed if not name.startswith("head.")} == {"backbone.res2"}


def test_reader_gives_the_samples_of_a_built_in_format(scenes, tmp_path):
    expected = {}
    for split, name in (("trainval", "train"), ("test", "test")):
        (tmp_path / name).mkdir()
        for sample in read_dataset(scenes, split).samples[:20]:
            rows = zip(sample.labels, sample.boxes.tolist(), strict=True)
            lines = [" ".join([label, *map(str, box)]) for label, box in rows]
            (tmp_path / name / f"{sample.path.stem}.b").write_text("\n".join(lines))
            shutil.copy(sample.path, tmp_path / name)
            expected[sample.name] = sample.labels, sample.boxes.tolist()
    (tmp_path / "mine.py").write_text(READER)
    overrides = [f"data.root={tmp_path}", f"data.reader={tmp_path}/mine.py:Reader"]
    overrides += ["data.reader_settings.suffix=.b", "novel_classes=red_disc"]
    splits = load_splits(load_config("demo", overrides))
    samples = [*splits.trainval, *splits.test]
    assert {sample.name: (sample.labels, sample.boxes.tolist()) for sample in samples} == expected


def test_pickled_config_carries_the_source_that_was_digested(tmp_path, monkeypatch):
    (path := tmp_path / "mine.py").write_text(RECIPE.replace('"regions"', '"proposals"'))
    config = load_config("demo", [f"recipe={path}:TwoStep"])
    pickled = pickle.dumps(config)
    path.unlink()
    monkeypatch.delitem(sys.modules, config.plugin_files[0].module_name)
    monkeypatch.setattr(plugins, "_loaded_files", {})
    restored = pickle.loads(pickled)
    assert restored.finetune.module == "proposals"
    assert plugins.resolve_plugin("recipe", restored.finetune.recipe).__name__ == "TwoStep"


def test_installed_plugin_is_identified_by_its_whole_package(tmp_path, monkeypatch):
    files = {
        "my_method/__init__.py": LOSS,
        "my_method-1.dist-info/METADATA": "Name: my_method\nVersion: 1\n",
        "my_method-1.dist-info/entry_points.txt": "[fsdet.losses]\nmine = my_method:Loss\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    first = load_config("demo", ["finetune.losses.a.type=mine"]).finetune.losses
    (tmp_path / "my_method/helper.py").write_text("WEIGHT = 2")
    second = load_config("demo", ["finetune.losses.a.type=mine"]).finetune.losses
    assert first != second and first["a"]["type"].startswith("mine@")


def test_import_of_a_neighboring_file_is_refused(tmp_path):
    (tmp_path / "my_helper.py").write_text("")
    (tmp_path / "mine.py").write_text(f"import my_helper\n{LOSS}")
    with pytest.raises(UserError, match="would not enter the run's digest"):
        load_config("demo", [f"finetune.losses.a.type={tmp_path}/mine.py:Loss"])


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit", "levit_128s"]
)
def test_timm_features_do_not_depend_on_the_batch(name):
    backbone = BackboneAdapter(build_backbone(f"timm/{name}"))
    images = [create_noise_image(seed, size) for seed, size in enumerate([(100, 70), (60, 130)])]
    together = backbone.eval()(ImageList.from_images(images), torch.float32)["res4"]
    alone = backbone(ImageList.from_images(images[:1]), torch.float32)["res4"]
    assert together.shape == (2, backbone.out_channels, 192 // 16, 128 // 16)
    torch.testing.assert_close(together[:1, :, :5, :7], alone[:, :, :5, :7])
    backbone.body.freeze_through("res3")
    assert {parameter.requires_grad for parameter in backbone.parameters()} == {True, False}


def test_timm_backbone_replaces_the_resnet_and_its_weights():
    model = load_config("split1_5shot", ["model.backbone=timm/convnext_tiny.in12k"]).model
    assert (model.name, model.pretrained) == ("convnext_tiny.in12k", "timm/convnext_tiny.in12k")
    with pytest.raises(UserError, match="timm has no model"):
        build_backbone("timm/convnxt")


def test_export_of_fixed_size_backbone_is_refused():
    model = build_tiny_model(["a"], backbone="timm/levit_128s", roi_channels=8)
    with pytest.raises(UserError, match="only 224-pixel tiles"):
        model.build_export_module(0.05, [0.05])
