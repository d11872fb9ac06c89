import json
import random

import pytest
from hypothesis import given, strategies

from benchmark_helpers import write_coco, write_document, write_target_set
from fsdet.config.loader import load_config
from fsdet.data.benchmarks.coco_shots import SHOT_COUNTS, regenerate_shots
from fsdet.data.folds import COCO_CLASSES, COCO_NOVEL_CLASSES, select_seen_classes
from fsdet.experiments.shots import obtain_shots
from fsdet.experiments.splits import load_splits
from fsdet.utils.errors import UserError


def load_shots(config_name, root, *overrides):
    paths = [f"data.root={root}", f"output_dir={root / '.output'}"]
    config = load_config(config_name, [*paths, "shots=2", *overrides])
    splits = load_splits(config)
    return config, splits, obtain_shots(config, splits)


def test_coco_classes_match_torchvision():
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights as Weights

    names = Weights.COCO_V1.meta["categories"]
    assert tuple(name for name in names[1:] if name != "N/A") == COCO_CLASSES
    novel_ids = [*range(1, 8), 9, *range(16, 22), 44, 62, 63, 64, 67, 72]
    assert tuple(names[category_id] for category_id in novel_ids) == COCO_NOVEL_CLASSES


@pytest.mark.parametrize("layout", ["tfa", "defrcn", "2014", "2017"])
@pytest.mark.parametrize("subdirectory", ["", "coco"])
def test_coco_layouts_give_the_same_splits(tmp_path, layout, subdirectory):
    document = write_coco(tmp_path, layout)
    config, splits, shots = load_shots("coco_10shot", tmp_path / subdirectory, "validation=none")
    assert (len(splits.training), len(splits.test)) == (30, 6)
    assert splits.fold.base == ("kite", "truck") and len(splits.fold.novel) == 20
    assert splits.training[0].areas[0] == document["annotations"][0]["area"]
    assert config.shot_source == ("published" if layout in ("tfa", "defrcn") else "drawn")
    assert len(shots) == 40
    if config.shot_source == "published":
        expected = [a["bbox"][0] for a in document["annotations"] if a["category_id"] == 1][:2]
        assert [shot.box[0] for shot in shots if shot.label == "person"] == pytest.approx(expected)


def test_published_shots_of_2014_match_the_images_of_2017(tmp_path):
    write_coco(tmp_path / "old", "tfa")
    write_coco(tmp_path / "new", "2017")
    lists = f"data.shot_lists={tmp_path / 'old/cocosplit'}"
    old_shots = load_shots("coco_10shot", tmp_path / "old")[2]
    new_shots = load_shots("coco_10shot", tmp_path / "new", lists, "data.years=[2017]")[2]
    assert [shot.box for shot in new_shots] == [shot.box for shot in old_shots]


def test_missing_shot_files_are_regenerated_except_for_seed_0(tmp_path):
    write_coco(tmp_path, "tfa")
    shots = {k: load_shots("coco_10shot", tmp_path, "seed=1", f"shots={k}")[2] for k in (1, 3)}
    boxes = {k: {tuple(shot.box) for shot in shots[k]} for k in shots}
    assert len(boxes[3]) == 60 and boxes[1] < boxes[3]
    with pytest.raises(UserError, match=r"full_box_3shot_airplane_trainval\.json does not exist"):
        load_shots("coco_10shot", tmp_path, "shots=3")


@given(strategies.integers(1, 9), strategies.integers(0, 1000))
def test_regenerated_shots_are_whole_images_nested_by_k(seed, data_seed):
    generator = random.Random(data_seed)
    index = {
        name: {f"{i}.jpg": [[0, 0, 1, 1]] * generator.choice([1, 1, 2, 5]) for i in range(90)}
        for name in ("person", "kite")
    }
    previous = {name: {} for name in index}
    for count in SHOT_COUNTS:
        selection = regenerate_shots(index, count, seed)
        for name, boxes_by_image in selection.items():
            assert sum(map(len, boxes_by_image.values())) == count
            assert all(boxes == index[name][image] for image, boxes in boxes_by_image.items())
            assert previous[name].keys() <= boxes_by_image.keys()
        previous = selection


def test_regenerated_shots_match_tfa():
    """The expected images are the output of TFA's prepare_coco_few_shot.py on this index."""
    index = {
        name: {str(i): [[0, 0, 1, 1]] * (1 + i % 3) for i in range(start, start + 60)}
        for name, start in (("bicycle", 100), ("person", 0))
    }
    selection = regenerate_shots(index, 5, seed=3)
    assert {name: list(images) for name, images in selection.items()} == {
        "person": ["15", "30", "0", "16"],
        "bicycle": ["126", "132", "114", "121"],
    }


def test_unreachable_shot_count_is_an_error():
    with pytest.raises(UserError, match="exactly 1 boxes of person"):
        regenerate_shots({"person": {"a.jpg": [[0, 0, 1, 1]] * 2}}, 1, seed=1)


@pytest.mark.parametrize("benchmark", ["cdfsod", "rf100vl", "odinw"])
def test_target_set_trains_on_its_shot_file_alone(tmp_path, benchmark):
    document = write_target_set(tmp_path / "A", benchmark)
    _, splits, shots = load_shots(benchmark, tmp_path, "dataset=A")
    assert (splits.fold.base, splits.fold.novel) == ((), ("crazing", "dog"))
    assert (len(splits.validation), len(splits.test)) == (0 if benchmark == "cdfsod" else 3, 4)
    expected = [annotation["bbox"][0] for annotation in document["annotations"]]
    assert [shot.box[0] for shot in shots] == pytest.approx(expected)
    assert all(len(shot.sample.labels) == 1 for shot in shots)


def test_odinw_set_may_be_nested_and_lack_a_test_split(tmp_path):
    directory = tmp_path / "Aquarium" / "Aquarium Combined.v2"
    write_target_set(directory, "odinw")
    (directory / "test").rename(tmp_path / ".test")
    _, splits, _ = load_shots("odinw", tmp_path, "dataset=Aquarium")
    assert (len(splits.validation), len(splits.test)) == (0, 3)
    write_target_set(tmp_path / "Aquarium" / "tiled", "odinw")
    with pytest.raises(UserError, match=r"Aquarium/Aquarium Combined\.v2, Aquarium/tiled"):
        load_shots("odinw", tmp_path, "dataset=Aquarium")


def test_target_set_errors_name_the_file(tmp_path):
    document = write_target_set(tmp_path / "A", "cdfsod")
    with pytest.raises(UserError, match=r"5_shot\.json does not exist"):
        load_shots("cdfsod", tmp_path, "dataset=A", "shots=5")
    assert len(load_shots("cdfsod", tmp_path, "dataset=A", "shots=5", "shot_source=drawn")[2]) == 10
    document["categories"][0]["name"] = "rust"
    write_document(tmp_path / "A/annotations/2_shot.json", document)
    with pytest.raises(UserError, match=r"2_shot\.json has the classes rust"):
        load_shots("cdfsod", tmp_path, "dataset=A")


def test_full_training_split_does_not_pass_as_shots(tmp_path):
    write_target_set(tmp_path / "A", "odinw")
    with pytest.raises(UserError, match="about 16 boxes a class"):
        load_shots("rf100vl", tmp_path, "dataset=A")


def test_set_may_be_the_data_root(tmp_path):
    write_target_set(tmp_path / "A", "cdfsod")
    config, splits, _ = load_shots("cdfsod", tmp_path / "A")
    assert (config.dataset, len(splits.test)) == ("A", 4)


@pytest.mark.parametrize("layout", ["tfa", "defrcn", "2017", "cdfsod", "rf100vl", "odinw"])
def test_check_accepts_each_layout(fsdet, tmp_path, layout):
    image_counts = {"cdfsod": 12, "rf100vl": 11, "odinw": 15}
    (write_target_set if layout in image_counts else write_coco)(tmp_path, layout)
    summary = json.loads(fsdet("check", tmp_path, "--json").out)
    assert summary["images"] == image_counts.get(layout, 36)


def test_seen_classes_match_across_spellings():
    classes = ["Dogs", "potted plant", "airplane", "bus", "fish"]
    assert select_seen_classes(classes, ["dog", "pottedplant", "aeroplane", "bus"]) == classes[:4]


@pytest.mark.parametrize(
    ("recipe", "steps", "drops"),
    [
        ("tfa", 240_000, [216_000]),
        ("defrcn", 12_000, [9600]),
        ("dcfs", 12_000, [9600]),
        ("defrcn_fsod", 4000, [3200]),
        ("fsce", 40_000, [30_000]),
    ],
)
def test_recipes_have_their_coco_schedules(recipe, steps, drops):
    config = load_config("coco_30shot", [f"recipe={recipe}"])
    schedule = config.finetune.get_schedule(30)
    assert (config.recipe, schedule.steps, schedule.drops) == (recipe, steps, drops)
    assert config.base.schedule.drops == [85_000, 100_000]
    assert config.finetune.has_novel_stage == (recipe == "tfa")
    assert list(config.finetune.losses) == (["decoupled"] if recipe == "dcfs" else [])
