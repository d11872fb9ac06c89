import unicodedata

import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import ExifTags, Image, ImageOps

from fsdet.data.formats.dataset import LabelSource, read_dataset
from fsdet.data.loader import ImageLoader
from fsdet.data.sampler import SampleRequest
from fsdet.data.transforms import Augmentation
from fsdet.structures.batch import PADDING
from fsdet.utils.errors import UserError
from helpers import format_annotation_xml, format_object_xml, write_pair

CAT = format_object_xml("cat", (11, 6, 30, 20))
CAT_BOX = [[10, 5, 30, 20]]
PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"
PART += "</bndbox></part>"
REORDERED = "<xmin>11</xmin><xmax>30</xmax><ymin>6</ymin><ymax>20</ymax>"


@pytest.mark.parametrize(
    "xml",
    [
        format_annotation_xml(CAT),
        format_annotation_xml(CAT, size=(0, 0)),
        format_annotation_xml(CAT, size=("", "")),
        format_annotation_xml(CAT, size=("60.0", "40.0")),
        format_annotation_xml(CAT, size=None),
        format_annotation_xml(format_object_xml("\n cat ", ("11.0", " 6 ", "3e1", "20.00"))),
        format_annotation_xml(format_object_xml("cat", (11, 6, 30, 20), PART)),
        format_annotation_xml(
            format_object_xml("cat", ("11,000", "6,000", "30,0", 20)), size=("60,0", "40,0")
        ),
        format_annotation_xml(
            format_object_xml("cat", (11, 6, 30, 20), "<difficult>Unspecified</difficult>")
        ),
        format_annotation_xml(f"<object><name>cat</name><bndbox>{REORDERED}</bndbox></object>"),
        "\ufeff" + format_annotation_xml(CAT).replace("><", ">\r\n<"),
        format_annotation_xml(CAT).replace(
            "<annotation>", '<annotation xmlns="urn:tool" verified="no">'
        ),
    ],
)
def test_xml_variants_parse_like_canonical_xml(tmp_path, xml):
    write_pair(tmp_path, "a", xml)
    dataset = read_dataset(tmp_path)
    (sample,) = dataset.samples
    assert (sample.boxes.tolist(), sample.labels) == (CAT_BOX, ("cat",))
    assert (sample.width, sample.height, sample.difficult.tolist()) == (60, 40, [False])
    assert dataset.problems == []


@pytest.mark.parametrize(
    ("corners", "boxes", "warning"),
    [
        ((0, 0, 61, 41), [[0, 0, 60, 40]], None),
        ((11.5, 6, 30.25, 20), [[10.5, 5, 30.25, 20]], None),
        ((30, 20, 11, 6), CAT_BOX, "reordered"),
        ((11, 6, 90, 20), [[10, 5, 60, 20]], "clipped"),
        ((11, 6, 11, 6), [], "dropped"),
        ((70, 6, 90, 20), [], "dropped"),
    ],
)
def test_boxes_are_clipped_reordered_or_dropped(tmp_path, corners, boxes, warning):
    write_pair(tmp_path, "a", format_annotation_xml(format_object_xml("cat", corners)))
    write_pair(tmp_path, "b", format_annotation_xml(CAT))
    dataset = read_dataset(tmp_path)
    assert dataset.samples[0].boxes.tolist() == boxes
    problems = [(p.file, p.severity, warning in p.message) for p in dataset.problems]
    assert problems == ([(str(tmp_path / "a.xml"), "warning", True)] if warning else [])


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        (format_annotation_xml(CAT)[:-20], "not readable XML"),
        ("<annotations/>", "<annotations>"),
        (format_annotation_xml(f"<objects>{CAT}</objects>"), "nested"),
        (format_annotation_xml(format_object_xml("", (1, 1, 5, 5))), "no <name>"),
        (format_annotation_xml(format_object_xml("cat", ("nan", 1, 5, 5))), "<xmin>"),
        (format_annotation_xml(format_object_xml("cat", (1, "1,500", 5, 5))), "1500 or 1.500"),
        (
            format_annotation_xml(
                format_object_xml("cat", (1, 1, 5, 5), "<difficult>2</difficult>")
            ),
            "0 or 1",
        ),
        (format_annotation_xml(format_object_xml("cat", (0.1, 0.2, 0.6, 0.9))), "fractions"),
        (format_annotation_xml(CAT, size=(120, 80)), "resized"),
    ],
)
def test_ambiguous_label_error_names_cause(tmp_path, xml, cause):
    write_pair(tmp_path, "a", xml)
    dataset = read_dataset(tmp_path)
    (problem,) = dataset.problems
    assert (dataset.samples, problem.severity) == ([], "error")
    assert cause in problem.message


@given(strategies.lists(strategies.tuples(*[strategies.floats(-1e6, 1e6)] * 4), max_size=5))
def test_arbitrary_coordinates_yield_valid_boxes_or_problem(tmp_path_factory, corner_lists):
    directory = tmp_path_factory.mktemp("any")
    objects = [format_object_xml("cat", corners) for corners in corner_lists]
    write_pair(directory, "a", format_annotation_xml(*objects))
    dataset = read_dataset(directory)
    boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in dataset.samples)])
    assert (boxes >= 0).all() and (boxes[:, 2:] <= (60, 40)).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert len(boxes) == len(corner_lists) or dataset.problems


@pytest.mark.parametrize(
    ("image_directory", "label_directory", "suffix"),
    [
        (".", ".", ".JPG"),
        ("JPEGImages", "Annotations", ".png"),
        ("photos 照片", "my labels [v=2]", ".jpeg"),
        ("VOCdevkit/VOC2007/JPEGImages", "VOCdevkit/VOC2007/Annotations", ".jpg"),
    ],
)
def test_labels_are_discovered_in_any_layout(tmp_path, image_directory, label_directory, suffix):
    name = unicodedata.normalize("NFD", "café")
    xml = format_annotation_xml(format_object_xml(name, (11, 6, 30, 20)))
    write_pair(
        tmp_path,
        "a (1).v2",
        xml,
        image_directory=image_directory,
        label_directory=label_directory,
        suffix=suffix,
    )
    (tmp_path / label_directory / "._a (1).v2.xml").write_bytes(b"\0\5\26\7")
    dataset = read_dataset(tmp_path)
    assert [(s.name, s.labels) for s in dataset.samples] == [(f"a (1).v2{suffix}", ("café",))]
    assert dataset.problems == []


def test_equal_stems_are_paired_per_directory(tmp_path):
    for split in ("train", "valid"):
        xml = format_annotation_xml(format_object_xml(split, (1, 1, 9, 9)))
        write_pair(
            tmp_path, "1", xml, image_directory=f"images/{split}", label_directory=f"labels/{split}"
        )
    pairs = [(s.path.parent.name, s.labels) for s in read_dataset(tmp_path).samples]
    assert pairs == [("train", ("train",)), ("valid", ("valid",))]


def test_windows_split_list_keeps_its_order(tmp_path):
    for stem in ("a", "b c", "d"):
        write_pair(tmp_path, stem, format_annotation_xml(CAT))
    (tmp_path / "ImageSets/Main").mkdir(parents=True)
    listing = "\ufeffd\r\n\r\nC:\\voc\\b c.jpg \r\nd\r\ngone\r\n"
    (tmp_path / "ImageSets/Main/test.txt").write_text(listing, encoding="utf-8")
    dataset = read_dataset(tmp_path, "test")
    assert [sample.name for sample in dataset.samples] == ["d.jpg", "b c.jpg"]
    assert ["gone" in problem.message for problem in dataset.problems] == [True]
    with pytest.raises(UserError, match="Its splits: test"):
        read_dataset(tmp_path, "val")


@pytest.mark.parametrize("declared", [(40, 60), (60, 40), None])
def test_exif_rotated_image_loads_with_aligned_box(tmp_path, declared):
    upright = Image.new("RGB", (40, 60))
    upright.paste("white", (8, 32, 24, 56))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "a.xml").write_text(
        format_annotation_xml(format_object_xml("cat", (9, 33, 24, 56)), size=declared)
    )
    loader = ImageLoader(read_dataset(tmp_path).samples, ["cat"], Augmentation([80], 200))
    batch = loader[[SampleRequest(0)]]
    rows, columns = (batch.images.tensor[0][..., 0] > 127).nonzero().T
    assert batch.boxes[0, 0].tolist() == [16, 64, 48, 112]
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == [16, 64, 48, 112]


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("declared", [(60, 40), None])
def test_boxes_in_stored_orientation_are_rotated_upright(tmp_path, orientation, declared):
    stored = Image.new("L", (60, 40))
    stored.paste(255, (10, 5, 30, 20))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "a.png", exif=stored.getexif())
    (tmp_path / "a.xml").write_text(format_annotation_xml(CAT, size=declared))
    expected = [list(ImageOps.exif_transpose(stored).getbbox())]

    dataset = LabelSource(tmp_path, "stored").read()
    assert (dataset.samples[0].boxes.tolist(), dataset.problems) == (expected, [])
    dataset = LabelSource(tmp_path, "upright").read()
    assert (dataset.samples[0].boxes.tolist(), dataset.problems) == (CAT_BOX, [])
    dataset = read_dataset(tmp_path)
    size_decides = declared and orientation > 4
    assert dataset.samples[0].boxes.tolist() == (expected if size_decides else CAT_BOX)
    (problem,) = dataset.problems
    assert ("were rotated" if size_decides else "--label-orientation") in problem.message


def test_image_without_objects_is_negative(tmp_path):
    write_pair(tmp_path, "a", format_annotation_xml())
    write_pair(tmp_path, "b", format_annotation_xml(CAT))
    loader = ImageLoader(read_dataset(tmp_path).samples, ["cat"], Augmentation([40], 60))
    batch = loader[[SampleRequest(0)]]
    assert batch.labels.tolist() == [[PADDING]]


def test_voc2007_test_has_expected_box_counts(unpacked):
    dataset = read_dataset(unpacked("voc-annotations"), "test", require_images=False)
    difficult = np.concatenate([sample.difficult for sample in dataset.samples])
    assert (len(dataset.samples), (~difficult).sum(), difficult.sum()) == (4952, 12032, 2944)


def test_empty_bccd_boxes_are_dropped_with_warnings(shared):
    dataset = read_dataset(shared / "bccd")
    assert len(dataset.samples) == 364
    assert ["dropped" in problem.message for problem in dataset.problems] == [True, True]
