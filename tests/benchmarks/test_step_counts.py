"""Limits on operators, synchronizations and input shapes, for the default config on VOC2007."""

from dataclasses import replace

import pytest
import torch
from step_counts import count_operators, count_shapes, count_step

from fsdet.config.loader import load_config
from fsdet.data.formats.dataset import read_dataset
from fsdet.engine.runtime import Runtime
from systems.preparation import build_workload


@pytest.fixture(scope="module")
def workload(scenes, tmp_path_factory):
    config = load_config("split1_5shot", [f"data.root={scenes}", "model.width=2", "shots=1"])
    runtime = Runtime(torch.device("cpu"))
    directory = tmp_path_factory.mktemp("counts")
    return build_workload(config, runtime, directory, with_detections=False)


@pytest.mark.parametrize(("micro_batch_size", "max_operators"), [(4, 4000), (16, 1400)])
def test_step_has_bounded_operator_count_and_no_synchronization(
    workload, micro_batch_size, max_operators
):
    counts = count_step(workload, micro_batch_size)
    assert counts.operators["aten.convolution_backward"] == 80 * 16 // micro_batch_size
    assert counts.operators.total() <= max_operators
    assert not counts.synchronizations
    assert counts.nms_box_counts == [100] * 16


def test_voc2007_has_bounded_shape_count_and_padding(workload, unpacked):
    (directory,) = unpacked("voc-annotations").rglob("VOC2007")
    samples = read_dataset(directory, "trainval", require_images=False).samples
    assert len(samples) == 5011
    shape_count, padding = count_shapes(replace(workload, train_samples=samples), 4)
    assert shape_count <= 128 and 1 < padding <= 1.35


@pytest.mark.parametrize(
    "synchronize",
    [
        torch.Tensor.tolist,
        torch.Tensor.nonzero,
        lambda values: bool(values.sum()),
        lambda values: values[values > 0],
        lambda values: torch.tensor([1], device=values.device),
    ],
)
def test_counter_detects_each_kind_of_synchronization(synchronize):
    assert count_operators(lambda: synchronize(torch.ones(3))).synchronizations.total() == 1
