import json
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmark_helpers import write_coco, write_target_set
from fsdet.config.loader import load_config
from fsdet.data import array_store, checks, duplicates, image_io
from fsdet.data.array_store import ArrayStore
from fsdet.experiments.shots import obtain_shots
from fsdet.experiments.splits import load_splits
from fsdet.structures.packed_samples import PackedSamples
from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_json_digest, compute_list_digest
from helpers import create_noise_image, format_annotation_xml, format_object_xml, make_sample


@pytest.fixture(scope="module")
def configs():
    return {
        "custom": load_config("demo", ["novel_classes=cat"]),
        "coco": load_config("coco_10shot", ["shots=2"]),
        "odinw": load_config("odinw", ["dataset=A", "shots=2"]),
    }


def relocate_config(config, root, output):
    return replace(config, data=replace(config.data, root=str(root)), output_dir=str(output))


def write_example(directory, index, label="dog", right=30):
    """BMP files of equal dimensions have equal sizes."""
    directory.mkdir(parents=True, exist_ok=True)
    create_noise_image(index).save(directory / f"{index}.bmp")
    objects = [format_object_xml(name, (5, 5, right, 30)) for name in ("cat", label)]
    (directory / f"{index}.xml").write_text(format_annotation_xml(*objects))


@pytest.fixture
def config(configs, tmp_path):
    """A custom data set with a box that is clipped, and whose validation split is its test set."""
    for index in range(4):
        split = "val" if index == 3 else "train"
        write_example(tmp_path / "data" / split, index, right=99 if index == 2 else 30)
    return relocate_config(configs["custom"], tmp_path / "data", tmp_path / "output")


@pytest.fixture
def decoded_names(monkeypatch):
    names = []

    def record_name(path):
        names.append(path.name)
        return image_io.compute_fingerprints(path)

    monkeypatch.setattr(checks, "compute_fingerprints", record_name)
    return names


def describe_samples(samples):
    return [
        {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in vars(sample).items()}
        for sample in samples
    ]


def describe_splits(splits):
    lists = splits.trainval, splits.training, splits.validation, splits.test
    return [describe_samples(samples) for samples in (*lists, splits.leaks, splits.leaks.values())]


def load_cached(config):
    return describe_splits(load_splits(config, write_cache=True))


def load_uncached(config):
    return describe_splits(load_splits(replace(config, cache_dir=str(config.output / "unused"))))


def forbid_opening_images(monkeypatch):
    monkeypatch.setattr(image_io, "open_image", lambda path: pytest.fail(f"{path} was opened"))


def test_second_load_opens_no_image_and_repeats_messages(config, monkeypatch, capsys, caplog):
    def load_with_messages():
        caplog.clear()
        return load_cached(config), capsys.readouterr().err + caplog.text

    expected, messages = load_with_messages()
    assert "was clipped" in messages and "has no test split" in messages
    forbid_opening_images(monkeypatch)
    assert load_with_messages() == (expected, messages)


def test_second_load_of_coco_keeps_leaks(configs, tmp_path, monkeypatch):
    write_coco(tmp_path, "2017")
    training, test = (min(tmp_path.glob(f"coco/{split}2017/*")) for split in ("train", "val"))
    shutil.copy(test, training)
    config = relocate_config(configs["coco"], tmp_path, tmp_path / "output")
    splits = load_splits(config, write_cache=True)
    assert [(first.path, second.path) for first, second in splits.leaks.items()] == [
        (training, test)
    ]
    forbid_opening_images(monkeypatch)
    monkeypatch.delattr(duplicates, "_match_thumbnails")
    assert load_cached(config) == describe_splits(splits)

    restored, test_samples = pickle.loads(pickle.dumps((splits, splits.test)))
    assert describe_splits(restored) == describe_splits(splits)
    assert set(restored.trainval) == {*restored.training, *restored.validation, *restored.leaks}
    assert set(restored.test) == set(test_samples)


def test_second_load_of_given_shots_opens_no_image(configs, tmp_path, monkeypatch):
    write_target_set(tmp_path / "A", "odinw")
    config = relocate_config(configs["odinw"], tmp_path, tmp_path / "output")
    expected = [s.to_json() for s in obtain_shots(config, load_splits(config, write_cache=True))]
    forbid_opening_images(monkeypatch)
    assert [shot.to_json() for shot in obtain_shots(config, load_splits(config))] == expected


def replace_image_keeping_metadata(directory):
    path = directory / "0.bmp"
    status = path.stat()
    create_noise_image(9).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_label(directory):
    path = directory / "0.xml"
    path.write_text(path.read_text().replace("dog", "cow"))


@pytest.mark.parametrize(
    ("change", "expected_names"),
    [
        (replace_image_keeping_metadata, ["0.bmp"]),
        (edit_label, []),
        (lambda directory: write_example(directory, 7), ["7.bmp"]),
        (lambda directory: (directory / "0.xml").unlink(), []),
    ],
)
def test_change_is_detected_and_decodes_only_new_images(
    config, decoded_names, change, expected_names
):
    original = load_cached(config)
    change(config.data_root / "train")
    decoded_names.clear()
    changed = load_cached(config)
    assert decoded_names == expected_names
    assert original != changed == load_uncached(config)


def test_removed_image_is_an_error_each_time(config):
    load_cached(config)
    (config.data_root / "train/0.bmp").unlink()
    for _ in range(2):
        with pytest.raises(UserError, match="no image named 0"):
            load_cached(config)


def test_image_beside_the_root_is_watched(config):
    root = config.data_root / "annotations"
    root.mkdir()
    for split in ("train", "val"):
        (root / split).mkdir()
        for path in config.data_root.glob(f"{split}/*.xml"):
            path.rename(root / split / path.name)
    moved = relocate_config(config, root, config.output)
    original = load_cached(moved)
    replace_image_keeping_metadata(config.data_root / "train")
    assert original != load_cached(moved) == load_uncached(moved)


def test_class_list_above_the_root_is_watched(config):
    root = config.data_root / "labels"
    for index, split in enumerate(("train", "test")):
        (root / split).mkdir(parents=True)
        create_noise_image(index).save(root / split / f"{index}.bmp")
        (root / split / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2\n1 0.5 0.5 0.4 0.4")
    moved = relocate_config(config, root, config.output)
    for name in ("dog", "cow"):
        (config.data_root / "data.yaml").write_text(json.dumps({"names": ["cat", name]}))
        assert load_splits(moved, write_cache=True).fold.base == (name,)


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"dog", b"cow")]
)
def test_damaged_cache_is_recomputed(config, decoded_names, damage):
    expected = load_cached(config)
    for path in config.output.rglob("*.arrays"):
        path.write_bytes(damage(path.read_bytes()))
    assert load_cached(config) == load_cached(config) == expected
    assert len(decoded_names) == 8


def test_cache_is_written_only_on_request_and_where_possible(config):
    expected = describe_splits(load_splits(config))
    assert not config.output.exists()
    config.output.touch()
    assert load_cached(config) == expected


def test_store_evicts_oldest_files(tmp_path, monkeypatch):
    monkeypatch.setattr(array_store, "MAX_BYTES", 2500)
    store = ArrayStore(tmp_path)
    for key in range(4):
        store.write(key, {"values": np.zeros(1000, np.uint8)})
        for path in tmp_path.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [store.read(key) is not None for key in range(4)] == [False, False, True, True]


def test_packing_preserves_every_field(tmp_path):
    labeled = make_sample("a", ["猫", "dog"], [[0, 0, 5.5, 5], [1, 2, 3, 4]])
    optional_fields = {"crowd": np.array([False, True]), "areas": np.array([0.1, 3])}
    complete = replace(labeled, **optional_fields, relative_path="b/a.jpg", content="digest")
    samples = [
        replace(complete, path=tmp_path / "\udcff.jpg", thumbnail=b"\0\1\0"),
        make_sample("empty", []),
        complete.ignore_crowds(),
        labeled,
    ]
    packed = PackedSamples.pack(samples)
    assert describe_samples(packed.unpack()) == describe_samples(samples)
    assert describe_samples([packed[2]]) == describe_samples(samples[2:3])


@pytest.mark.parametrize("count", [0, 1, 32, 70])
def test_list_digest_equals_json_digest(count):
    items = [["é", (index / 3,), {"b": 1, "a": None}] for index in range(count)]
    assert compute_list_digest(iter(items)) == compute_json_digest(items)
