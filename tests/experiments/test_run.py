import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fsdet import Detector
from fsdet.config.loader import load_config
from fsdet.data.benchmarks.voc_shots import get_shot_list_path
from fsdet.experiments.directories import StageDirectory
from fsdet.experiments.splits import load_splits
from fsdet.modeling.serialization import read_stored
from fsdet.structures.batch import IGNORED
from fsdet.utils.memory import fit_shared_memory
from helpers import (
    assert_same_weights,
    build_train_arguments,
    read_last_weights,
    read_results,
    start_command,
    wait_for_exit,
)


@pytest.fixture
def base(finished):
    (path,) = finished.glob("base/*/model.safetensors")
    return path


@pytest.fixture
def output(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "output")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_run_shots(output):
    _, directory = read_results(output)
    return json.loads((directory / "shots.json").read_text())["shots"]


def test_run_writes_results_protocol_and_tensorboard_events(finished):
    results, directory = read_results(finished)
    assert {"step", "model", "nAP50", "bAP50", "AP50", "per_class"} == set(results["last"])
    assert (results["last"]["step"], len(results["last"]["per_class"])) == (8, 20)
    scores = results["validation_AP50"]
    assert list(scores) == ["4", "8"]
    assert scores[str(results["selected"]["step"])] == max(scores.values())
    protocol = results["protocol"]
    assert (protocol["other_objects"], protocol["labelled_boxes_seen"]) == ("unknown", 10)
    assert protocol["base_stage"]["novel_objects"] == "background"
    tags = EventAccumulator(str(directory / "tensorboard")).Reload().Tags()
    assert {"loss/total", "learning_rate", "validation/AP50"} <= set(tags["scalars"])
    assert tags["images"]


def test_default_recipe_changes_only_novel_class_weights(finished, base):
    base_weights = read_stored(base, "model").groups["weights"]
    finetuned_weights = read_last_weights(finished)
    for name, expected in base_weights.items():
        actual = finetuned_weights[name]
        if name.startswith("head."):
            # The 15 base classes come first, with 4 box deltas each. The background is last.
            actual = actual[:60] if "bbox_pred" in name else torch.cat([actual[:15], actual[-1:]])
        assert torch.equal(actual, expected), name


def test_finished_run_is_not_modified(fsdet, scenes, output):
    before = read_files(output)
    for extra_arguments in ([], ["--resume"], ["--eval-only"], ["metric=coco"]):
        captured = fsdet(*build_train_arguments(scenes, output, *extra_arguments))
        assert "Already complete" in captured.out and "Novel AP50" in captured.out
        assert all(
            fragment in captured.out for fragment in ("sampling", "shuffle", "worker", "blue_ring")
        )
    assert "Novel AP " in captured.out
    assert read_files(output) == before


@pytest.mark.parametrize(
    ("override", "base_count"),
    [("seed=1", 1), ("finetune.steps=9", 1), ("base.steps=7", 2), ("validation=none", 2)],
)
def test_changed_setting_creates_new_run_and_reuses_identical_base(
    fsdet, scenes, output, override, base_count
):
    before = read_files(output)
    fsdet(*build_train_arguments(scenes, output, "--resume", override))
    assert len(list(output.rglob("results.json"))) == 2
    assert len(list(output.glob("base/*"))) == base_count
    assert before.items() <= read_files(output).items()


def test_half_shot_check_extends_finished_run_and_matches_smaller_run(fsdet, scenes, output):
    results, directory = read_results(output)
    captured = fsdet(*build_train_arguments(scenes, output, "half_shot_check=true"))
    assert "Half-shot check" in captured.out
    assert read_results(output)[0] == results
    assert "Half-shot check" in (directory / "report.html").read_text()
    (check_path,) = directory.glob("half_shots-*/check.json")
    captured = fsdet(*build_train_arguments(scenes, output, "shots=1", "half_shot_check=true"))
    assert "cannot be halved" in captured.err
    (one_shot_path,) = output.glob("*_1shot_*/results.json")
    check_scores = json.loads(check_path.read_text())["last"]["per_class"]
    one_shot_scores = json.loads(one_shot_path.read_text())["last"]["per_class"]
    assert check_scores == one_shot_scores != results["last"]["per_class"]


def test_added_default_setting_keeps_directory_name(finished):
    for path in finished.rglob("settings.json"):
        settings = json.loads(path.read_text())["settings"]
        del settings["model"]["affine"], settings["base"]["dropout"]
        title = path.parent.name.rpartition("-")[0]
        assert StageDirectory(path.parent.parent, title, settings, "").path == path.parent


def test_insufficient_shared_memory_suggests_docker_option(fsdet, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdet.utils.memory.SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**16))
    assert "--shm-size" in fsdet(*build_train_arguments(scenes, tmp_path, "workers=2"), code=1).err


def test_inference_batch_size_is_limited_by_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdet.utils.memory.SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4 * 2**30))
    sizes = [fit_shared_memory(ranks, 8, 800 * 1333 * 3, 4, 16, nccl=True) for ranks in (2, 4, 8)]
    assert sizes == [16, 13, 6]


def test_run_identity_depends_on_data_content_not_path(fsdet, scenes, output, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "moved")
    assert "Already complete" in fsdet(*build_train_arguments(data, output)).out
    annotation_path = data / "VOC2007/Annotations/000001.xml"
    annotation_path.write_text(annotation_path.read_text().replace("<difficult>0", "<difficult>1"))
    fsdet(*build_train_arguments(data, output))
    assert len(list(output.glob("base/*"))) == 2


def test_resume_with_changed_setting_is_rejected(fsdet, scenes, output):
    (read_results(output)[1] / "results.json").unlink()
    captured = fsdet(*build_train_arguments(scenes, output, "--resume", "finetune.crop=0"), code=1)
    assert "finetune.crop (was 0.1, now 0.0)" in captured.err


def test_weights_are_independent_of_test_labels(fsdet, scenes, finished, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for annotation_path in data.glob("VOC2007/Annotations/0001*.xml"):
        annotation_path.write_text(annotation_path.read_text().replace("red_", "blue_"))
    fsdet(*build_train_arguments(data, tmp_path / "out"))
    assert_same_weights(finished, tmp_path / "out")
    expected_scores = read_results(finished)[0]["validation_AP50"]
    assert read_results(tmp_path / "out")[0]["validation_AP50"] == expected_scores


def test_base_weights_replace_base_stage(fsdet, scenes, finished, base, tmp_path):
    fsdet(*build_train_arguments(scenes, tmp_path, f"base.weights={base.parent}"))
    assert not (tmp_path / "base").exists()
    assert_same_weights(finished, tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [("model.depth=18", "model.depth=10"), ("novel_classes=red_star", "19 base classes")],
)
def test_incompatible_base_weights_are_rejected(fsdet, scenes, base, tmp_path, override, message):
    captured = fsdet(
        *build_train_arguments(scenes, tmp_path, f"base.weights={base}", override), code=1
    )
    assert message in captured.err and not list(tmp_path.rglob("*.safetensors"))


def test_tfa_trains_all_classes_on_single_box_samples(fsdet, scenes, finished, tmp_path):
    fsdet(*build_train_arguments(scenes, tmp_path, "recipe=tfa"))
    assert read_results(tmp_path)[0]["protocol"]["labelled_boxes_seen"] == 40
    (base,) = tmp_path.glob("base/*/model.safetensors")
    assert not read_stored(base, "model").groups["weights"]["head.cosine"].any()
    assert read_last_weights(tmp_path)["head.cosine"].all()
    assert read_run_shots(tmp_path)[-10:] == read_run_shots(finished)


@pytest.mark.parametrize(
    "override",
    [
        "finetune.cache=false",
        "finetune.other_objects=keep",
        "finetune.other_objects=ignore",
        "finetune.classifier=linear",
    ],
)
def test_finetune_option_changes_weights(fsdet, scenes, finished, base, tmp_path, override):
    fsdet(*build_train_arguments(scenes, tmp_path, f"base.weights={base}", override))
    weights = read_last_weights(tmp_path)["head.cls_score.weight"]
    default_weights = read_last_weights(finished)["head.cls_score.weight"]
    assert weights.isfinite().all() and not torch.equal(weights, default_weights)


def test_default_spares_suspected_objects(fsdet, scenes, base, tmp_path, monkeypatch):
    # After so few steps the model suspects no RoI, so this rule suspects all distant ones.
    monkeypatch.setattr(
        "fsdet.detectors.faster_rcnn.box_predictor.ignore_unlabeled_objects",
        lambda labels, ious, logits: labels.masked_fill(ious < 0.1, IGNORED),
    )
    weights = []
    for name, overrides in {"default": [], "other": ["finetune.other_objects=background"]}.items():
        fsdet(*build_train_arguments(scenes, tmp_path / name, f"base.weights={base}", *overrides))
        weights.append(read_last_weights(tmp_path / name)["head.cls_score.weight"])
    assert not torch.equal(*weights)


def test_shots_command_writes_same_shots_as_run(fsdet, scenes, finished, base, tmp_path):
    results, directory = read_results(finished)
    novel_classes = ",".join(results["protocol"]["novel_classes"])
    shot_file = tmp_path / "s.json"
    fsdet("shots", scenes, "--shots", 2, "--out", shot_file, f"novel_classes={novel_classes}")
    assert shot_file.read_text() == (directory / "shots.json").read_text()
    overrides = [f"base.weights={base}", f"shot_file={shot_file}"]
    fsdet(*build_train_arguments(scenes, tmp_path, *overrides))
    assert_same_weights(finished, tmp_path)


def test_support_images_are_disjoint_from_validation(fsdet, scenes, finished, output, tmp_path):
    splits = load_splits(load_config("demo", [f"data.root={scenes}"]))
    support_names = {shot["image"] for shot in read_run_shots(finished)}
    assert support_names.isdisjoint(sample.name for sample in splits.validation)

    # Published shots in validation images remove those images from validation.
    published_samples = set()
    for class_name in splits.fold.novel:
        sample = next(sample for sample in splits.validation if class_name in sample.labels)
        get_shot_list_path(tmp_path, class_name, 1, 0).write_text(f"/other/root/{sample.name}\n")
        published_samples.add(sample)
    overrides = ["shot_source=published", "shots=1", f"data.shot_lists={tmp_path}"]
    captured = fsdet(*build_train_arguments(scenes, output, *overrides))
    assert f"{10 - len(published_samples)} validation" in captured.out
    assert len(list(output.glob("base/*"))) == 1


def test_diverging_run_reports_loss_and_images(fsdet, scenes, tmp_path):
    overrides = ["base.learning_rate=1e9", "base.clip_norm=null"]
    stderr = fsdet(*build_train_arguments(scenes, tmp_path, *overrides), code=1).err
    assert "region_class" in stderr and "not finite on 0000" in stderr


def test_missing_data_and_missing_run_are_reported(fsdet, scenes, tmp_path):
    assert "fsdet download voc" in fsdet(*build_train_arguments(tmp_path, tmp_path), code=1).err
    arguments = build_train_arguments(scenes, tmp_path)
    assert "VOC2012" in fsdet(*arguments, "data.years=[2007,2012]", code=1).err
    assert "no finished run" in fsdet(*arguments, "--eval-only", code=1).err


def test_r101_config_runs_both_stages_on_voc_images(shared, tmp_path):
    data = shutil.copytree(shared / "voc-sample", tmp_path / "data", copy_function=shutil.copyfile)
    test_list = data / "VOC2007/ImageSets/Main/test.txt"
    test_list.write_text("\n".join(test_list.read_text().split()[:21]))
    arguments = [
        *("--config-file", "configs/split1_5shot.yaml"),
        *(f"data.root={data}", f"output_dir={tmp_path / 'output'}"),
        *("base.steps=2", "finetune.steps=2", "batch_size=2", "kernels=standard"),
        *("model.pretrained=null", "model.train_sizes=[64]", "model.test_size=64"),
        *("model.train_proposals=4", "model.test_proposals=2", "model.sampled_regions=4"),
    ]
    assert "motorbike" in wait_for_exit(start_command(arguments, before=["tools/train_net.py"]))
    protocol = read_results(tmp_path / "output")[0]["protocol"]
    assert protocol["novel_classes"] == ["bird", "bus", "cow", "motorbike", "sofa"]
    assert (protocol["validation_pictures"], protocol["test_pictures"]) == (42, 21)


def test_special_characters_in_names_are_preserved(fsdet, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    output = tmp_path / "结果 [k=5]"
    for annotation_path in data.glob("VOC2007/Annotations/*.xml"):
        text = (
            annotation_path.read_text().replace("red_disc", "café").replace("red_star", "[b]猫 :x:")
        )
        annotation_path.write_text(text, encoding="utf-8")
    assert "[b]猫 :x:" in fsdet(*build_train_arguments(data, output, "novel_classes=café")).out
    results, directory = read_results(output)
    assert Detector.load(directory).classes[::19] == ("[b]猫 :x:", "café")
    assert "café" in results["last"]["per_class"]
    assert '"café"' in (directory / "shots.json").read_text(encoding="utf-8")
