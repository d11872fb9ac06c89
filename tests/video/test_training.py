import json

import pytest
import torch
from safetensors.torch import load_file

from fsdet import video
from fsdet.engine.checkpoint import Checkpointer
from fsdet.modeling.serialization import read_stored, write_stored
from fsdet.utils.errors import UserError
from fsdet.video.methods import METHODS
from fsdet.video.methods.resnet import ResNetMethod
from fsdet.video.training import TEMPORARY_CACHE
from fsdet.video.validation import Validator
from video_helpers import ORDERS, TINY, build_tiny_model, format_overrides, write_corner_order_clips

CPU_OPTIONS = {"device": "cpu", "precision": "fp32"}


def train_tiny_model(clip_root, name, out, runtime=CPU_OPTIONS, **overrides):
    settings = TINY[name] | overrides
    return video.train(
        clip_root / "base", name, out, novel=clip_root / "novel", settings=settings, **runtime
    )


def measure_accuracy(clip_root, runtime=CPU_OPTIONS, **options):
    scores = video.evaluate(
        clip_root / "novel", ways=3, shots=1, episodes=500, **runtime, **options
    )
    return scores["accuracy"]


@pytest.mark.parametrize("name", ["protonet", "strm", "molo"])
def test_only_temporal_methods_learn_frame_order(clip_root, tmp_path, name):
    base = write_corner_order_clips(tmp_path / "base", set(ORDERS) - set(ORDERS[2:18:3]), 4)
    settings = TINY[name] | {"episodes": 160, "learning_rate": 2e-3, "hold_out": False}
    if name == "molo":  # MoLo's accuracy stays at chance level for more episodes
        settings |= {"episodes": 320, "period": 170, "learning_rate": 4e-3}
    model = video.train(base, name, tmp_path / "model", settings=settings, **CPU_OPTIONS)
    trained_accuracy = measure_accuracy(clip_root, model=model)
    if name == "protonet":
        assert trained_accuracy == pytest.approx(100 / 3, abs=10)
    else:
        assert (
            trained_accuracy > 80
            and measure_accuracy(clip_root, method=name, settings=settings) < 65
        )


@pytest.mark.parametrize("name", [name for name in METHODS if "dinov2" not in name])
def test_resuming_at_each_checkpoint_gives_identical_weights(
    clip_root, tmp_path, monkeypatch, name
):
    expected_weights = load_file(
        train_tiny_model(clip_root, name, tmp_path / "uninterrupted", checkpoint_every=4)
    )
    save = Checkpointer.save
    interrupt_count = 0

    def save_and_interrupt(*arguments, **groups):
        save(*arguments, **groups)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpointer, "save", save_and_interrupt)
    path = tmp_path / "resumed" / "model.safetensors"
    while not path.exists():
        try:
            train_tiny_model(clip_root, name, path.parent, checkpoint_every=4)
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count == (6 if name == "cdfsl_v" else 3)  # with each stage's step 0
    torch.testing.assert_close(load_file(path), expected_weights, atol=0, rtol=0)
    assert not list(path.parent.rglob("step_*"))


def mock_validation(monkeypatch, scores):
    """Make validation return `scores` in turn. Return the set that collects its clips' paths."""
    remaining_scores, paths = iter(scores), set()

    def get_next_score(validator):
        paths.update(clip.path for encoded, _ in validator.sets for clip in encoded.subset.clips)
        return next(remaining_scores)

    monkeypatch.setattr(Validator, "compute_accuracy", get_next_score)
    return paths


def read_training_metadata(model):
    return read_stored(model, "video_model").description["training"]


def test_validation_selects_best_checkpoint(clip_root, tmp_path, monkeypatch):
    step_4_model = train_tiny_model(
        clip_root, "protonet", tmp_path / "early", episodes=4, validation_episodes=0
    )
    paths = mock_validation(monkeypatch, [30, 40, 70, 50, 60])
    selected_model = train_tiny_model(
        clip_root, "protonet", tmp_path / "selected", episodes=8, checkpoint_every=2
    )
    torch.testing.assert_close(load_file(selected_model), load_file(step_4_model), atol=0, rtol=0)
    expected_stage = {"steps": 8, "selected": 4, "initial_accuracy": 30, "accuracy": 70}
    assert read_training_metadata(selected_model)["stages"] == {"episodes": expected_stage}
    assert {path.parts[-3] for path in paths} == {"val"}


@pytest.mark.parametrize("name", ["transfer", "cdfsl_v", "trajectory"])
def test_training_that_only_harms_returns_initial_weights(clip_root, tmp_path, monkeypatch, name):
    mock_validation(monkeypatch, [50, 40, 50, 40])
    model = train_tiny_model(clip_root, name, tmp_path)
    weights = read_stored(model, "video_model").groups["weights"]
    torch.testing.assert_close(weights, build_tiny_model(name).state_dict(), atol=0, rtol=0)


def test_base_set_without_validation_classes_holds_some_out(clip_root, tmp_path, monkeypatch):
    base = clip_root / "base" / "train"
    paths = mock_validation(monkeypatch, [30, 40])
    model = video.train(base, "protonet", tmp_path / "a", settings=TINY["protonet"], **CPU_OPTIONS)
    metadata = read_training_metadata(model)
    assert sorted({path.parent.name for path in paths}) == metadata["held_out_classes"]
    assert (len(paths), metadata["clips"]) == (3 * 6, 5 * 6)

    settings = TINY["protonet"] | {"hold_out": False}
    model = video.train(base, "protonet", tmp_path / "b", settings=settings, **CPU_OPTIONS)
    metadata = read_training_metadata(model)
    assert metadata["clips"] == 8 * 6 and not metadata["validated"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("cdfsl_v", {}), ("molo", {"freeze_at": 3}), ("transfer", {"freeze_at": 4})],
)
def test_cache_size_does_not_change_weights(clip_root, tmp_path, name, overrides):
    models = []
    for gigabytes in (0, 0.001, 1):  # for no clip, for a few, and for all
        options = CPU_OPTIONS | {"cache_gigabytes": gigabytes}
        output_directory = tmp_path / str(gigabytes)
        models.append(train_tiny_model(clip_root, name, output_directory, options, **overrides))
        assert not (output_directory / TEMPORARY_CACHE).exists()
    for model in models[1:]:
        torch.testing.assert_close(load_file(model), load_file(models[0]), atol=1e-3, rtol=0)


def test_frozen_stages_keep_their_weights_and_are_computed_once(clip_root, tmp_path, monkeypatch):
    options = CPU_OPTIONS | {"cache_dir": tmp_path / "cache"}
    train_tiny_model(clip_root, "protonet", tmp_path / "a", options, freeze_at=4)
    monkeypatch.setattr(ResNetMethod, "encode", None)  # another method reuses the features
    mock_validation(monkeypatch, [30, 40])
    model = train_tiny_model(clip_root, "strm", tmp_path / "b", options, freeze_at=4)
    weights = read_stored(model, "video_model").groups["weights"]
    changed = {
        key
        for key, value in build_tiny_model("strm").state_dict().items()
        if key.startswith("backbone.") and not torch.equal(value, weights[key])
    }
    assert changed and all(".layer4." in key and ".running_" not in key for key in changed)


def test_two_ranks_train_the_weights_of_one(fsdet, clip_root, tmp_path):
    overrides = {"episodes": 8, "episodes_per_step": 2, "freeze_at": 3, "learning_rate": 1e-4}
    expected_model = train_tiny_model(clip_root, "strm", tmp_path / "one", **overrides)
    argv = ["video", "train", clip_root / "base", *format_overrides(TINY["strm"] | overrides)]
    argv += ["--method", "strm", "--device", "cpu", "--precision", "fp32", "--num-gpus", 2]
    fsdet(*argv, "--out", tmp_path / "two")
    model = tmp_path / "two" / "model.safetensors"
    assert read_training_metadata(model)["stages"]["episodes"]["selected"] == 4
    torch.testing.assert_close(load_file(model), load_file(expected_model), atol=2e-5, rtol=0)


def test_model_without_newer_settings_loads_with_their_first_values(clip_root, tmp_path):
    first_values = METHODS["trajectory"].first_values
    model = train_tiny_model(clip_root, "trajectory", tmp_path, **first_values)
    expected_accuracy = measure_accuracy(clip_root, model=model)
    stored = read_stored(model, "video_model")
    for key in [*first_values, "hold_out"]:
        del stored.description["settings"][key]
    write_stored(tmp_path / "first.safetensors", "video_model", stored.description, stored.groups)
    assert measure_accuracy(clip_root, model=tmp_path / "first.safetensors") == expected_accuracy


def test_cli_trains_evaluates_and_rejects_class_leakage(fsdet, clip_root, tmp_path):
    base, novel = clip_root / "base", clip_root / "novel"
    argv = ["--method", "CDFSL-V", "--out", tmp_path, *format_overrides(TINY["cdfsl_v"])]
    assert "--novel" in fsdet("video", "train", base, *argv, code=1).err
    argv += ["--novel", novel]
    assert "36 test clips" in fsdet("video", "train", base, *argv).err
    assert "another model" in fsdet("video", "train", base, *argv, "seed=1", code=1).err

    evaluate_argv = ["--model", tmp_path, "--ways", 3, "--shots", 1, "--episodes", 30]
    scores = json.loads(fsdet("video", "evaluate", novel, *evaluate_argv, "--json").out)
    assert scores["episodes"] == 30 and scores["protocol"]["clips_seen_unlabelled"] == 36
    output = fsdet("video", "evaluate", novel, *evaluate_argv).out
    assert f"{scores['accuracy']:.1f} ± {scores['interval']:.1f}" in output
    assert "without labels" in output
    result = fsdet("video", "evaluate", base, *evaluate_argv, "--split", "val", code=1)
    assert "trained on test classes" in result.err
    result = fsdet("video", "evaluate", novel, *evaluate_argv, "--method", "strm", code=1)
    assert "is a CDFSL-V model" in result.err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--method", "trx"], "must be one of protonet"),
        (["sise=32"], "Did you mean size"),
        (["size=big"], "Correct size"),
        (["frames=1"], "from 2 to 128"),
        (["--method", "trajectory", "size=100"], "multiple of 14"),
        (["--shots", "6"], "needs 7 examples"),
        (["--ways", "1"], "ways must be at least 2"),
        (["--split", "val"], "no val clips"),
        (["--class-splits", "kinetics"], "one of hmdb51"),
        (["--model", "nowhere"], "does not exist"),
    ],
)
def test_invalid_argument_is_reported(fsdet, clip_root, argv, message):
    assert message in fsdet("video", "evaluate", clip_root / "novel", *argv, code=1).err


def test_undecodable_clips_are_reported_before_training(tmp_path):
    for name in "ab":
        (tmp_path / "set" / name).mkdir(parents=True)
        (tmp_path / "set" / name / "bad.mp4").write_text("<html>")
    with pytest.raises(UserError, match="2 of the clips"):
        video.train(tmp_path / "set", "protonet", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_imagenet_protonet_accuracy_on_real_clips(fsdet, shared):
    argv = ["video", "evaluate", shared / "video" / "ssv2-frames", "--method", "protonet"]
    scores = json.loads(fsdet(*argv, "--episodes", 2000, "frames=2", "size=112", "--json").out)
    assert scores["accuracy"] == pytest.approx(40, abs=2) and 0.8 < scores["interval"] < 1.1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", METHODS)
def test_gpu_model_has_same_accuracy_on_cpu(clip_root, tmp_path, name, precision):
    model = train_tiny_model(clip_root, name, tmp_path, {"device": "cuda", "precision": precision})
    assert all(torch.isfinite(weight).all() for weight in load_file(model).values())
    gpu_accuracy = measure_accuracy(clip_root, {"device": "cuda", "precision": "fp32"}, model=model)
    assert gpu_accuracy == pytest.approx(measure_accuracy(clip_root, model=model), abs=2)
