from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from fsdet.config.solver import Schedule, StageConfig
from fsdet.data.sampler import Seeds
from fsdet.engine.checkpoint import Checkpointer
from fsdet.engine.runtime import Runtime
from fsdet.engine.stage import PRETRAINED_GROUP, ParameterGroup, Solver, StageLoader, TrainStage
from fsdet.engine.trainer import run_stage
from fsdet.utils.errors import UserError

POINTS = torch.arange(10.0).view(5, 2) / 10
CONFIG = StageConfig(learning_rate=0.4, pretrained_factor=0.5, weight_decay=0.01)
SOLVER = Solver("Fitting", CONFIG, Schedule(6, warmup=2, drops=[4]), Seeds.derive(0, 0), 6, 2)


def build_layer():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 1)


def train_layer(
    directory,
    points=POINTS,
    after_checkpoint=lambda: None,
    optimizer="sgd",
    hook=None,
    loader_options=None,
    **runtime_options,
):
    """Minimize a linear layer's squared output on `points`, and return its weights."""

    def load(micro_batches):
        for requests in micro_batches:
            indices = [request.sample for request in requests]
            names = [f"p{index}.jpg" for index in indices]
            yield SimpleNamespace(names=names, points=points[indices])

    layer = build_layer()
    if hook:
        layer.register_forward_hook(hook)
    stage = TrainStage(
        layer,
        lambda batch, step: {"square": layer(batch.points)[:, 0] ** 2},
        StageLoader(len(points), load, **loader_options or {}),
        replace(SOLVER, config=replace(CONFIG, optimizer=optimizer)),
        {PRETRAINED_GROUP: ParameterGroup([layer.bias])},
    )
    runtime = Runtime(torch.device("cpu"), **runtime_options)
    checkpointer = Checkpointer(directory, "head", {})
    run_stage(stage, runtime, checkpointer, after_checkpoint=after_checkpoint)
    return layer.state_dict()


@pytest.mark.parametrize("micro_batch_size", [1, 4, 6])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_gradient_accumulation_matches_global_batch_update(tmp_path, micro_batch_size, name):
    layer = build_layer()
    groups = [
        {"params": [parameter], "weight_decay": 0.01} for parameter in (layer.weight, layer.bias)
    ]
    optimizer = (
        torch.optim.SGD(groups, momentum=0.9) if name == "sgd" else torch.optim.AdamW(groups)
    )
    for step, factor in enumerate([0.001, 0.5005, 1, 1, 0.1, 0.1]):
        for group, group_factor in zip(optimizer.param_groups, (1, 0.5), strict=True):
            group["lr"] = 0.4 * 6 / 16 * factor * group_factor
        optimizer.zero_grad()
        indices = [SOLVER.seeds.get_request(6 * step + offset, 5).sample for offset in range(6)]
        layer(POINTS[indices]).square().mean().backward()
        optimizer.step()
    assert_close(
        train_layer(tmp_path, optimizer=name, micro_batch_size=micro_batch_size), layer.state_dict()
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_truncated_checkpoint_resumes_from_previous_one(tmp_path, precision, name):
    expected = train_layer(tmp_path, optimizer=name, precision=precision)
    newest = tmp_path / "step_0000006.safetensors"
    newest.write_bytes(newest.read_bytes()[:-4])
    calls = []
    resumed = train_layer(
        tmp_path, after_checkpoint=lambda: calls.append(1), optimizer=name, precision=precision
    )
    assert_close(resumed, expected, atol=0, rtol=0)
    assert len(calls) == 2  # after restoring step 4, and after step 6


def test_non_finite_loss_error_names_term_and_image(tmp_path):
    points = POINTS.clone()
    points[3] = torch.nan
    with pytest.raises(UserError, match=r"step 1: the loss square is not finite on p3\.jpg\. "):
        train_layer(tmp_path, points)
    assert not list(tmp_path.iterdir())


def test_schedules_stretch_and_decay():
    assert Schedule(15000, 100, [10000, 13300]).stretch(150) == Schedule(150, 100, [100, 133])
    factors = [Schedule(100).compute_factor(step, "cosine") for step in (0, 50, 100)]
    assert factors == pytest.approx([1, 0.5, 0])


def test_sorting_the_global_batch_leaves_the_update_unchanged(tmp_path):
    inputs = []
    options = {
        "loader_options": {"sort_key": lambda request: request.sample},
        "micro_batch_size": 3,
    }
    weights = train_layer(
        tmp_path / "sorted", hook=lambda _, args, out: inputs.append(args[0]), **options
    )
    assert_close(weights, train_layer(tmp_path / "unsorted"))
    assert (torch.cat(inputs[:2])[:, 0].diff() >= 0).all()


def build_out_of_memory_hook(max_batch_size, sizes, from_call=0):
    """Return a forward hook that makes the backward pass of over `max_batch_size` inputs fail."""

    def raise_error(_):
        raise torch.OutOfMemoryError

    def hook(module, inputs, output):
        sizes.append(len(output))
        if len(output) > max_batch_size and len(sizes) > from_call:
            output.register_hook(raise_error)

    return hook


def test_out_of_memory_halves_the_micro_batch_and_keeps_the_update(tmp_path, capsys):
    sizes = []
    weights = train_layer(
        tmp_path / "limited", hook=build_out_of_memory_hook(1, sizes, 3), micro_batch_size=3
    )
    assert_close(weights, train_layer(tmp_path / "unlimited"))
    # The second micro-batch of step 2 fails, after the first has added its gradient.
    assert sizes == [3] * 4 + [1] * 30
    assert "out of memory with 3 images" in capsys.readouterr().err


@pytest.mark.parametrize(("is_divisible", "expected"), [(True, [6, 3, 1]), (False, [6])])
def test_out_of_memory_is_raised_when_halving_cannot_help(tmp_path, is_divisible, expected):
    sizes, loader_options = [], {"is_divisible": is_divisible}
    with pytest.raises(torch.OutOfMemoryError):
        train_layer(
            tmp_path,
            hook=build_out_of_memory_hook(0, sizes),
            loader_options=loader_options,
            micro_batch_size=16,
        )
    assert sizes == expected
