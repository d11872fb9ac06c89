"""Masks, fold lists and the PASCAL-5i data set."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy.io import savemat
from torch.utils.data import DataLoader

from fsdet.data.folds import VOC_CLASSES
from fsdet.episodic import Pascal5i
from fsdet.episodic.masks import MASK_VALUES, compute_voc_color, get_mask_value, read_mask
from fsdet.episodic.pascal import PascalDirectory, read_published_lists
from fsdet.utils.errors import UserError
from helpers import create_noise_image

PALETTE = np.array([compute_voc_color(value) for value in range(256)], np.uint8)


@pytest.fixture
def voc_copy(voc_root, tmp_path):
    """A copy of the VOC2007 directory that a test may modify."""
    return shutil.copytree(voc_root / "VOC2007", tmp_path / "VOC2007")


def load_stem_label_pairs(voc, split, folds=range(4)):
    examples = [example for fold in folds for example in voc.load_examples(fold, split)]
    return {(example.image_path.stem, example.label) for example in examples}


@given(arrays(np.uint8, (5, 7), elements=strategies.sampled_from(MASK_VALUES)))
def test_read_mask_is_independent_of_png_mode(tmp_path_factory, mask):
    path = tmp_path_factory.getbasetemp() / "mask.png"
    grayscale = Image.fromarray(mask)
    indexed = Image.fromarray(mask)
    indexed.putpalette(PALETTE.tobytes())
    rgb = Image.fromarray(PALETTE[mask])
    optimized = rgb.convert("P", palette=Image.Palette.ADAPTIVE)
    for image in (grayscale, indexed, rgb, rgb.convert("RGBA"), optimized):
        image.save(path)
        assert read_mask(path).tolist() == mask.tolist()


def test_voc_masks_decode_to_palette_indices(shared):
    paths = sorted((shared / "voc-sample/VOC2007/SegmentationClass").iterdir())[::20]
    assert paths
    for path in paths:
        assert (read_mask(path) == np.asarray(Image.open(path))).all()


def test_derived_lists_match_published_lists(shared, unpacked):
    root = shared / "voc-sample"
    list_directory = next(unpacked("pascal5i-lists").rglob("trn")).parent
    published_labels = read_published_lists(list_directory / "trn")
    published_labels |= read_published_lists(list_directory / "val")
    voc = PascalDirectory(root)
    stems = {stem for name in ("train", "val", "test") for stem in voc._read_list_stems(name)}
    published_pairs = {
        (stem, name) for stem in stems for name in published_labels.get(f"2007_{stem}", ())
    }

    def derive_pairs(small_objects):
        return {
            (stem, name) for stem in stems for name in voc._read_mask_classes(stem, small_objects)
        }

    assert len(published_pairs) == 903
    assert published_pairs <= derive_pairs(small_objects=True)
    # The differences are objects whose boundary is within a pixel of their third grid point.
    assert len(published_pairs ^ derive_pairs(small_objects=False)) <= 9
    published_voc = PascalDirectory(root, list_directory)
    train_pairs = load_stem_label_pairs(published_voc, "train")
    test_pairs = load_stem_label_pairs(published_voc, "test")
    assert train_pairs | test_pairs == published_pairs


def test_train_and_test_splits_have_disjoint_classes_and_images(voc_root):
    for fold in range(4):
        train_pairs = load_stem_label_pairs(PascalDirectory(voc_root), "train", [fold])
        test_pairs = load_stem_label_pairs(PascalDirectory(voc_root), "test", [fold])
        novel_classes = set(VOC_CLASSES[5 * fold : 5 * fold + 5])
        assert {name for _, name in test_pairs} == novel_classes
        assert {name for _, name in train_pairs} == set(VOC_CLASSES) - novel_classes
        assert not {stem for stem, _ in train_pairs} & {stem for stem, _ in test_pairs}


def test_novel_class_is_background_in_train_split(voc_root):
    dataset = Pascal5i(voc_root, fold=0, split="train", size=96)
    example = next(item for item in dataset if item["file"] == "000004.jpg")  # a bottle and a bus
    assert (example["name"], example["box_count"]) == ("bus", 1)
    assert example["segments"].unique().tolist() == [0, 1 + dataset.classes.index("bus"), 255]


def test_sbd_adds_training_images_but_no_validation_images(voc_copy):
    root = voc_copy.parent
    sbd_directory = root / "benchmark_RELEASE/dataset/cls"
    sbd_directory.mkdir(parents=True)
    create_noise_image(size=(96, 64)).save(voc_copy / "JPEGImages/extra.jpg")
    mask = np.full((64, 96), get_mask_value("sofa"), np.uint8)
    for stem in ("extra", "000000", "000040", "missing image"):
        savemat(sbd_directory / f"{stem}.mat", {"GTcls": {"Segmentation": mask}})
    with_sbd = load_stem_label_pairs(PascalDirectory(root), "train")
    shutil.rmtree(sbd_directory)
    without_sbd = load_stem_label_pairs(PascalDirectory(root), "train")
    assert with_sbd == without_sbd | {("extra", "sofa")}


def test_list_file_may_have_bom_and_crlf(voc_copy, voc_root):
    path = voc_copy / "ImageSets/Segmentation/val.txt"
    path.write_text("\ufeff" + path.read_text().replace("\n", " \r\n\r\n"), "utf-8")
    expected = load_stem_label_pairs(PascalDirectory(voc_root), "test")
    assert load_stem_label_pairs(PascalDirectory(voc_copy), "test") == expected


MASK_PATH = "SegmentationClass/000040.png"
TRAIN_LIST_PATH = "ImageSets/Segmentation/train.txt"
CORRUPTIONS_BY_MESSAGE = {
    "match no VOC class": lambda root: create_noise_image(size=(96, 64)).save(root / MASK_PATH),
    "is 9x9": lambda root: Image.new("L", (9, 9)).save(root / MASK_PATH),
    "000040.png": lambda root: (root / MASK_PATH).write_bytes(b"no"),
    "lists 000040, which lacks": lambda root: (root / MASK_PATH).unlink(),
    "000040.xml": lambda root: (root / "Annotations/000040.xml").unlink(),
    "both list 000040": lambda root: (root / TRAIN_LIST_PATH).write_text("000040"),
    "lacks JPEGImages or": lambda root: shutil.rmtree(root / "SegmentationClass"),
}


@pytest.mark.parametrize("message", CORRUPTIONS_BY_MESSAGE)
def test_corrupt_data_is_reported(voc_copy, message):
    CORRUPTIONS_BY_MESSAGE[message](voc_copy)
    with pytest.raises(UserError, match=message):
        for split in ("test", "train"):
            Pascal5i(voc_copy, 0, split)


@pytest.mark.parametrize(("worker_count", "batch_size"), [(0, None), (1, 2)])
def test_data_loader_yields_episodes(voc_root, worker_count, batch_size):
    dataset = Pascal5i(voc_root, fold=1, size=48)
    sampler = dataset.episodes(ways=3, shots=2, episodes=4, seed=1)
    batches = list(DataLoader(dataset, batch_size, sampler=sampler, num_workers=worker_count))
    assert len(batches) == 4 // (batch_size or 1)
    batch_shape = (batch_size,) if batch_size else ()
    assert batches[0]["support"]["picture"].shape == (*batch_shape, 6, 3, 48, 48)
    assert batches[0]["query"]["mask"].shape == (*batch_shape, 3, 48, 48)
    assert batches[0]["query"]["boxes"].shape == (*batch_shape, 3, 1, 4)


def test_images_masks_boxes_and_labels_are_aligned(voc_root):
    dataset = Pascal5i(voc_root, fold=1, size=192)
    for episode_indices in dataset.episodes(ways=2, shots=1, episodes=5):
        episode = dataset[episode_indices]
        support = episode["support"]
        assert not {*support["file"]} & {*episode["query"]["file"]}
        for index, name in enumerate(episode["classes"]):
            assert (support["name"][index], support["label"][index]) == (name, index)
            is_foreground = support["mask"][index] == 1
            assert torch.equal(is_foreground, support["segments"][index] == index + 1)
            ys, xs = is_foreground.nonzero().T.tolist()
            expected_box = [min(xs), min(ys), max(xs) + 1, max(ys) + 1]
            assert support["boxes"][index, 0].tolist() == pytest.approx(expected_box, abs=0.01)
            color = 255 * support["picture"][index][:, is_foreground].median(dim=1).values
            assert color.tolist() == pytest.approx(compute_voc_color(get_mask_value(name)), abs=6)
