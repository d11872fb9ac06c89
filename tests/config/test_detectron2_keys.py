"""YAML files and overrides as users of detectron2, TFA and DeFRCN write them."""

from argparse import ArgumentParser

import pytest

from fsdet.cli.options import add_overrides, collect_overrides
from fsdet.config.loader import load_config
from fsdet.config.solver import Schedule
from fsdet.utils.errors import UserError

COMMON = "MODEL: {MASK_ON: False, RESNETS: {DEPTH: 101}}\nSOLVER: {IMS_PER_BATCH: 16}\n"
DEFRCN = """_BASE_: common.yaml
MODEL:
  WEIGHTS: /Path/to/Base
  BACKBONE: {FREEZE: False}
  RPN: {ENABLE_DECOUPLE: True, BACKWARD_SCALE: 0.0, FREEZE: False}
  ROI_HEADS: {ENABLE_DECOUPLE: True, BACKWARD_SCALE: 0.001, FREEZE_FEAT: True, CLS_DROPOUT: True}
DATASETS:
  TRAIN: ("voc_2007_trainval_all3_5shot_seed7", )
SOLVER: {BASE_LR: 0.01, STEPS: "(2000,)", MAX_ITER: 2500, WARMUP_ITERS: 0}
TEST: {PCB_ENABLE: True}
"""


def parse_arguments(*arguments):
    parser = ArgumentParser()
    add_overrides(parser, "key=value", "")
    return collect_overrides(parser.parse_intermixed_args(arguments))


def test_defrcn_file_gives_the_defrcn_recipe(tmp_path):
    (tmp_path / "common.yaml").write_text(COMMON)
    (tmp_path / "run.yaml").write_text(DEFRCN)
    config = load_config(tmp_path / "run.yaml")
    overrides = ["recipe=defrcn", "seed=7", "shot_source=published"]
    expected = load_config("split3_5shot", overrides)
    assert config.finetune.get_schedule(5) == expected.finetune.get_schedule(5)
    config.finetune.schedules = expected.finetune.schedules
    assert config.to_dict() == expected.to_dict()


def test_coco_data_set_name_gives_the_coco_recipe(tmp_path):
    (tmp_path / "common.yaml").write_text(COMMON)
    text = DEFRCN.replace("voc_2007_trainval_all3_5shot", "coco14_trainval_all_30shot")
    (tmp_path / "run.yaml").write_text(text)
    config = load_config(tmp_path / "run.yaml")
    assert (config.benchmark, config.metric, config.shots, config.seed) == ("coco", "coco", 30, 7)
    assert len(config.novel) == 20 and config.base.schedule.steps == 110_000


def test_overrides_in_either_spelling(tmp_path):
    overrides = parse_arguments(
        *("recipe=tfa", "SOLVER.MAX_ITER=300", "OUTPUT_DIR", "my runs", "--opts"),
        *("SOLVER.BASE_LR", "0.002", "SOLVER.IMS_PER_BATCH", "4", "SOLVER.STEPS", "(100, 200)"),
        *("MODEL.WEIGHTS", "base.safetensors"),
    )
    config = load_config("split1_5shot", overrides)
    assert (config.output_dir, config.base.weights) == ("my runs", "base.safetensors")
    assert config.finetune.get_schedule(5) == Schedule(300, 10, [100, 200])
    # fsdet's rate is that of a batch of 16, and BASE_LR is the one that is applied.
    assert config.finetune.learning_rate * config.batch_size / 16 == pytest.approx(0.002)
    assert load_config("split1_5shot", overrides, eval_only=True).weights == "base.safetensors"


@pytest.mark.parametrize(
    "override",
    [
        "SOLVER.NESTEROV=True",
        "MODEL.MASK_ON=True",
        "SOLVER.MAX_ITER=many",
        "DATASETS.TRAIN=('lvis_v0.5_train',)",
    ],
)
def test_unsupported_key_is_named(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        load_config("split1_5shot", [override])
