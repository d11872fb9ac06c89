"""COCO, YOLO and CVAT labels as their tools export them."""

import json
import math
import zipfile

import numpy as np
import pytest
import yaml
from hypothesis import given, strategies
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fsdet.data.collation import pad_targets
from fsdet.data.formats.dataset import LabelSource, read_dataset
from fsdet.data.shots import Shot, read_shots, write_shots
from fsdet.structures.batch import IGNORED
from fsdet.utils.errors import UserError
from helpers import (
    build_train_arguments,
    create_noise_image,
    format_annotation_xml,
    format_object_xml,
    read_results,
    start_command,
    wait_for_exit,
    write_pair,
)

BOX = [12, 10, 36, 30]  # in an image of 60 × 40
LINE = "0.4 0.5 0.4 0.5"
CVAT_BOX = '<box label="cat" xtl="12" ytl="10" xbr="36" ybr="30"/>'
CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax"
LABEL_STUDIO_SIZE = {"original_width": 60, "original_height": 40}
PERCENT_BOX = {"x": 20, "y": 25, "width": 40, "height": 50}
CAT_LABEL = {"rectanglelabels": ["cat"]}
ROTATED_BOX = [14, 8, 34, 32]  # BOX at 90°


def write_files(directory, files):
    """Write `files`, a dict of relative path to text. None stands for a noise image."""
    for seed, (name, content) in enumerate(files.items()):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            create_noise_image(seed).save(path, "JPEG")
        else:
            path.write_text(content, encoding="utf-8", newline="")
    return directory


def format_coco(name="a.jpg", objects=({},), **changes):
    defaults = {"id": 0, "image_id": 5, "category_id": 7, "bbox": [12, 10, 24, 20]}
    document = {
        "images": [{"id": 5, "file_name": name, "width": 60, "height": 40}],
        "categories": [
            {"id": 0, "name": "pets"},
            {"id": 7, "name": "cat", "supercategory": "pets"},
        ],
        "annotations": [defaults | overrides for overrides in objects],
    }
    return json.dumps(document | changes)


def format_cvat(shapes=CVAT_BOX, attributes='name="a.jpg"'):
    return f'<annotations><image {attributes} width="60" height="40">{shapes}</image></annotations>'


def format_labelme(*shapes):
    shapes = [{"label": "cat", "shape_type": "rectangle", "group_id": None} | s for s in shapes]
    size = {"imageWidth": 60, "imageHeight": 40}
    return json.dumps({"shapes": shapes, "imagePath": "old name.jpg", "imageData": None} | size)


def format_label_studio(*values, url="/data/upload/1/0a1b2c3d-a.jpg"):
    results = [{"id": "x", "value": value} | LABEL_STUDIO_SIZE for value in values]
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    unlabeled_task = {"data": {"image": "b.jpg"}, "annotations": []}
    return json.dumps([{"data": {"image": url}, "annotations": annotations}, unlabeled_task])


def read_single_sample(location, split=None, warning=None):
    dataset = read_dataset(location, split)
    if warning:
        (problem,) = dataset.problems
        assert problem.severity == "warning" and warning in problem.message
    else:
        assert dataset.problems == []
    (sample,) = dataset.samples
    return sample


EXPORTS = {
    "labelImg, YOLO": {"a.JPG": None, "a.txt": f"1 {LINE}\n", "classes.txt": "dog\ncat\n"},
    "Windows": {
        "a.png": None,
        "a.TXT": f"\ufeff1.0\t{LINE} \r\n\r\n",
        "x.names": "\ufeffdog\r\ncat",
    },
    "Label Studio, YOLO": {
        "images/my a.jpg": None,
        "labels/0a1b2c3d-my%20a.txt": f"0 {LINE}",
        "classes.txt": "cat",
        "notes.json": '{"categories": [{"id": 0, "name": "cat"}]}',
    },
    "Label Studio, COCO": {
        "images/a.jpg": None,
        "result.json": format_coco("../../upload/1/a.jpg"),
    },
    "Roboflow, Darknet": {
        "train/a.rf.1f.jpg": None,
        "train/a.rf.1f.txt": f"0 {LINE}",
        "train/_darknet.labels": "cat",
        "README.roboflow.txt": "This dataset was exported",
    },
    "Roboflow, COCO": {"train/a.jpg": None, "train/_annotations.coco.json": format_coco()},
    "Roboflow, COCO, a root named as its class": {
        "a.jpg": None,
        "_annotations.coco.json": format_coco(
            categories=[{"id": n, "name": "cat"} for n in (0, 7)]
        ),
    },
    "Roboflow, VOC": {
        "a.jpg": None,
        "a.xml": "<annotation><folder></folder><object><name>cat</name><occluded>0</occluded>"
        "<bndbox><xmin>13</xmin><xmax>36</xmax><ymin>11</ymin><ymax>30</ymax></bndbox>"
        "</object></annotation>",
    },
    "Ultralytics": {
        "images/train/a.jpg": None,
        "labels/train/a.txt": f"3 {LINE}",
        "data.yaml": "path: C:\\data\ntrain: images\\train\nnames: {0: no, 3: cat}",
    },
    "Ultralytics, polygon": {"a.jpg": None, "a.txt": "0 .2 .25 .6 .5 .3 .75", "a.names": "cat"},
    "Ultralytics, pose": {
        "a.jpg": None,
        "a.txt": f"0 {LINE} .3 .3 2 .4 .4 0",
        "data.yml": "kpt_shape: [2, 3]\nnames: [cat]",
    },
    "COCO, polygon alone": {
        "a.jpg": None,
        "a.json": format_coco(
            objects=[{"bbox": [], "segmentation": [[12, 10, 20, 20], [36, 30, 20, 20]]}]
        ),
    },
    "COCO, ids as text": {
        "a.jpg": None,
        "a.json": "\ufeff" + format_coco("C:\\x\\a.jpg", [{"image_id": "5", "category_id": 7.0}]),
    },
    "CVAT": {"images/a.jpg": None, "annotations.xml": format_cvat()},
    "CVAT, brushed mask in COCO": {
        "images/default/a.jpg": None,
        "annotations/instances_default.json": format_coco(
            objects=[{"iscrowd": 1, "attributes": {"occluded": False}}]
        ),
    },
    "YOLO, decimal commas": {"a.jpg": None, "a.txt": "0 0,4 0,5 0,4 0,500", "a.names": "cat"},
    "YOLO, commas": {"a.jpg": None, "a.txt": "0,0.4,0.5,0.4,0.5", "a.names": "cat"},
    "YOLO, commas and spaces": {"a.jpg": None, "a.txt": "0, 0.4, 0.5, 0.4, 0.5", "a.names": "cat"},
    "YOLO, semicolons": {"a.jpg": None, "a.txt": "0;0,4;0,5;0,4;0,5;", "a.names": "cat"},
    "YOLO, keypoints with visibility": {
        "a.jpg": None,
        "a.txt": f"0 {LINE} .3 .3 2 0 0 0",
        "a.names": "cat",
    },
    "YOLO, a polygon that could be keypoints": {
        "a.jpg": None,
        "a.txt": f"0 {LINE} .2 .25 .6 .3 .3 .75",
        "data.yaml": "task: segment\nnames: [cat]",
    },
    "YOLO, a copy in another format": {
        "train/a.png": None,
        "train/a.txt": f"0 {LINE}",
        "train/a.CR2": "raw",
        "data.yaml": "train: train\nnames: [cat]",
    },
    "an unknown suffix": {"a.img": None, "x.json": format_coco("a.img")},
    "no suffix": {"a": None, "a.txt": f"0 {LINE}", "a.names": "cat"},
    "invisible characters": {"a.jpg": None, "a.txt": f"0 {LINE}", "a.names": "\u200bcat\xa0"},
    "CVAT, decimal commas": {
        "a.jpg": None,
        "x.xml": format_cvat('<polygon label="cat" points="12,00,10,00;36,00,30,00"/>'),
    },
    "LabelMe": {"a.jpg": None, "a.json": format_labelme({"points": [[36, 30], [12, 10]]})},
    "X-AnyLabeling": {
        "a.jpg": None,
        "a.json": format_labelme(
            {"points": [[12, 10], [36, 10], [36, 30], [12, 30]], "difficult": False}
        ),
    },
    "Label Studio, JSON": {"a.jpg": None, "x.json": format_label_studio(PERCENT_BOX | CAT_LABEL)},
    "Label Studio, a separate label": {
        "a.jpg": None,
        "x.json": format_label_studio(
            PERCENT_BOX, {"labels": ["cat"]}, url="/data/local-files/?d=a.jpg"
        ),
    },
    "Label Studio, JSON-MIN": {
        "a.jpg": None,
        "x.json": json.dumps(
            [{"photo": "s3://x/a.jpg?v=1", "label": [PERCENT_BOX | CAT_LABEL | LABEL_STUDIO_SIZE]}]
        ),
    },
    "CSV": {"a.jpg": None, "x.csv": f"{CSV_HEADER}\na.jpg,cat,12,10,36,30", "log.csv": "a,b"},
    "CSV from a spreadsheet": {
        "a.jpg": None,
        "x.csv": "\ufeffMy labels\r\nImage;X min;X max;Y min;Y max;Label\r\n;;;;;\r\n"
        'a.jpg;12,0;36;10;30;"cat"\r\n',
    },
    "CSV of makesense.ai": {
        "a.jpg": None,
        "x.csv": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,"
        "image_height\ncat,12,10,24,20,a.jpg,60,40",
    },
    "an outdated CSV": {
        "a.jpg": None,
        "x.xml": format_cvat(),
        "x.csv": f"{CSV_HEADER}\na,dog,1,1,5,5",
    },
    "two formats that agree": {
        "a.jpg": None,
        "a.json": format_coco(),
        "annotations.xml": format_cvat(),
    },
}


@pytest.mark.parametrize("export", EXPORTS)
def test_each_export_format_yields_expected_box(tmp_path, export):
    sample = read_single_sample(write_files(tmp_path, EXPORTS[export]))
    assert sample.boxes.tolist() == [pytest.approx(BOX)]
    assert (sample.labels, sample.difficult.tolist()) == (("cat",), [False])


POINTS = 'label="cat" points="12,10;20,20;36,30"'
ROTATION = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
ELLIPSE_HALF_EXTENT = math.sqrt((12**2 + 10**2) / 2)
CUBOID = " ".join(
    f'x{corner}{face}="{x}" y{corner}{face}="{y}"'
    for face, x, y in ((1, 12, 10), (2, 36, 30))
    for corner in ("tl", "tr", "bl", "br")
)


@pytest.mark.parametrize(
    ("name", "text", "box"),
    [
        ("x.xml", format_cvat(f"<polygon {POINTS}/>"), BOX),
        ("x.xml", format_cvat(f"<polyline {POINTS}/>"), BOX),
        ("x.xml", format_cvat(f'<cuboid label="cat" {CUBOID}/>'), BOX),
        (
            "x.xml",
            format_cvat('<mask label="cat" rle="1" left="12" top="10" width="24" height="20"/>'),
            BOX,
        ),
        (
            "x.xml",
            format_cvat(
                f'<skeleton label="cat"><points {POINTS}/>'
                '<points outside="1" points="0,0"/></skeleton>'
            ),
            BOX,
        ),
        (
            "x.xml",
            format_cvat(
                '<polygon label="cat" group_id="1" points="12,10;15,15"/>'
                '<polygon label="cat" group_id="1" points="30,20;36,30"/>'
            ),
            BOX,
        ),
        (
            "x.xml",
            format_cvat('<ellipse label="cat" cx="24" cy="20" rx="12" ry="10" rotation="45"/>'),
            [
                24 - ELLIPSE_HALF_EXTENT,
                20 - ELLIPSE_HALF_EXTENT,
                24 + ELLIPSE_HALF_EXTENT,
                20 + ELLIPSE_HALF_EXTENT,
            ],
        ),
        ("x.xml", format_cvat(CVAT_BOX.replace("/>", ' rotation="90"/>')), ROTATED_BOX),
        ("x.json", format_coco(objects=[{"attributes": {"rotation": 270}}]), ROTATED_BOX),
        (
            "a.json",
            format_labelme({"shape_type": "circle", "points": [[24, 20], [27, 24]]}),
            [19, 15, 29, 25],
        ),
        (
            "x.json",
            format_label_studio(CAT_LABEL | PERCENT_BOX | {"x": 50, "rotation": 90}),
            [10, 10, 30, 34],
        ),
        (
            "x.json",
            format_label_studio(
                {"ellipselabels": ["cat"], "x": 40, "y": 50, "radiusX": 20, "radiusY": 25}
            ),
            BOX,
        ),
        ("a.xml", format_annotation_xml(format_object_xml("cat", BOX, ROTATION)), [13, 7, 34, 32]),
        (
            "a.xml",
            format_annotation_xml(
                "<object><name>cat</name><polygon><x1>13</x1><y1>30</y1><x2>36</x2><y2>11</y2>"
                "</polygon></object>"
            ),
            BOX,
        ),
    ],
)
def test_shape_is_converted_to_enclosing_box(tmp_path, name, text, box):
    sample = read_single_sample(write_files(tmp_path, {"a.jpg": None, name: text}))
    assert sample.boxes.tolist() == [pytest.approx(box)]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": f"0 {LINE}\n2 {LINE}", "classes.txt": "dog\ncat"}, "Line 2 has class 2"),
        ({"a.txt": f"1 {LINE}", "classes.txt": "dog\n\ncat"}, "Line 1 has class 1"),
        ({"a.txt": "0 24 20 24 20"}, "fractions"),
        ({"a.txt": f"0 {LINE} .3 .5 .5 .4 .4 .6"}, "kpt_shape"),
        ({"a.txt": f"cat {LINE}"}, "'cat'"),
        ({"a.txt": f"0 {LINE}", "a.names": "cat", "data.yaml": "names: [dog]"}, "out of date"),
        ({"a.txt": "", "gone.txt": f"0 {LINE}"}, "no image named gone"),
        ({"x.json": format_coco()[:-9]}, "not valid JSON"),
        (
            {"x.json": format_coco(objects=[{"category_id": 9}])},
            "a.jpg: Object 1 has category_id 9",
        ),
        ({"x.json": format_coco(objects=[{"image_id": 9}])}, "image_id 9"),
        ({"x.json": format_coco(objects=[{"bbox": [1, 2, 3, 4, 45]}])}, "[x, y, width, height]"),
        ({"x.json": format_coco(objects=[{"bbox": [0.1, 0.2, 0.3, 0.4]}])}, "fractions"),
        ({"x.json": format_coco(categories=[{"id": 7, "name": n} for n in "ab"])}, "the id 7"),
        ({"x.json": format_coco(images=[{"id": 5}])}, "'file_name' is missing"),
        (
            {"x.json": format_coco(objects=[{}, {"bbox": [1, 1, 5, 5]}]), "x.xml": format_cvat()},
            "otherwise",
        ),
        (
            {"x.json": format_coco(categories=[{"id": 7, "name": "cat\x1b[2J"}])},
            "control character",
        ),
        ({"annotations.xml": ""}, "not readable XML"),
        ({"a.xml": "<annotation>\n<path>a&b</path></annotation>"}, "Line 2 has an unescaped amp"),
        ({"x.xml": format_cvat('<polygon label="cat" points="1,5,2;3,4"/>')}, "'1,5,2'"),
        ({"x.csv": "image,label,x,y,w,h\na.jpg,cat,24,20,24,20"}, "a corner or the center"),
        ({"x.csv": f"{CSV_HEADER}\na.jpg,cat,12,5,10,36,30"}, "Line 2 has 7 values"),
        ({"b.dng": "raw", "b.txt": f"0 {LINE}"}, "unsupported format DNG"),
        ({"x.json": format_label_studio({"rle": [1], "brushlabels": ["cat"]})}, "brush mask"),
        ({"x.xml": format_cvat('<blob label="cat"/>')}, "<blob>"),
        ({"x.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"x.xml": format_cvat().replace('"60"', '"120"')}, "resized"),
    ],
)
def test_ambiguous_label_error_names_cause(tmp_path, files, cause):
    problems = read_dataset(write_files(tmp_path, {"a.jpg": None, **files})).problems
    (error,) = [problem for problem in problems if problem.severity == "error"]
    assert cause in error.message


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"a.txt": f"0 {LINE} 0.9", "a.names": "cat"}, "sixth number"),
        ({"a.txt": f"0 {LINE}\n" * 2, "a.names": "cat"}, "repeats object 1"),
        ({"a.txt": f"0 {LINE}", "classes.txt": "cat", "data.yaml": "names: [dog]"}, "out of date"),
        (
            {
                "a.txt": f"0 {LINE}",
                "classes.txt": "cat",
                "notes.json": '{"categories": [{"id": 0, "name": "dog"}]}',
            },
            "classes.txt, which decides",
        ),
        ({"a.txt": f"0 {LINE}", "a.names": "cat", "b.jxl": ""}, "JXL"),
        ({"x.xml": format_cvat(CVAT_BOX + '<tag label="night"/>')}, "tag night"),
    ],
)
def test_unused_label_content_produces_warning(tmp_path, files, warning):
    sample = read_single_sample(write_files(tmp_path, {"a.jpg": None, **files}), warning=warning)
    assert sample.labels == ("cat",)


def test_explicit_class_list_takes_precedence(tmp_path):
    files = {"a.jpg": None, "a.txt": f"0 {LINE}", "classes.txt": "cta", "data.yaml": "names: [cat]"}
    sample = read_single_sample(
        write_files(tmp_path, files) / "data.yaml", warning="data.yaml, which decides"
    )
    assert sample.labels == ("cat",)


@pytest.mark.parametrize("suffix", ["txt", "xml"])
@pytest.mark.parametrize("export", ["Roboflow, VOC", "labelImg, YOLO", "LabelMe", "CSV"])
def test_empty_label_file_marks_negative_image(fsdet, tmp_path, export, suffix):
    write_files(tmp_path, EXPORTS[export] | {"b.jpg": None, f"b.{suffix}": "\r\n"})
    report = json.loads(fsdet("check", tmp_path, "--json").out)
    assert (report["images"], report["negative_images"], report["problems"]) == (2, 1, [])


def test_empty_labels_are_counted_and_zero_boxes_is_error(fsdet, tmp_path):
    write_files(
        tmp_path, {f"{stem}.jpg": None for stem in "abc"} | {f"{stem}.txt": "" for stem in "abc"}
    )
    assert "no box in any of the 3 images" in fsdet("check", tmp_path, code=1).out
    write_files(tmp_path, {"a.txt": f"0 {LINE}"})
    assert "2 of 3 images have empty labels" in fsdet("check", tmp_path).out


def test_identical_train_and_val_form_one_split(fsdet, tmp_path):
    settings = "train: images\nval: images\nnames: [cat]"
    write_files(
        tmp_path, {"images/a.jpg": None, "labels/a.txt": f"0 {LINE}", "data.yaml": settings}
    )
    assert LabelSource(tmp_path).splits == ["train"]
    (problem,) = json.loads(fsdet("check", tmp_path, "--json").out)["problems"]
    assert (problem["severity"], "no val split" in problem["message"]) == ("warning", True)


def test_zip_archive_error_names_cause(fsdet, tmp_path):
    zipfile.ZipFile(tmp_path / "export.zip", "w").close()
    for path in (tmp_path, tmp_path / "export.zip"):
        assert "export.zip is a zip archive" in fsdet("check", path, code=1).err


def test_shot_file_distinguishes_images_with_equal_names(tmp_path):
    for name in ("day", "night"):
        write_files(tmp_path, {f"{name}/1.jpg": None, f"{name}/1.txt": f"0 {LINE}"})
    samples = read_dataset(tmp_path).samples
    for sample in samples:
        write_shots(tmp_path / "shots.json", [Shot(sample, 0)], {})
        assert read_shots(tmp_path / "shots.json", samples, ["0"], 1) == [Shot(sample, 0)]


def test_empty_data_yaml_is_error(fsdet, tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.txt": f"0 {LINE}", "data.yaml": ""})
    assert "data.yaml is empty" in "".join(fsdet("check", tmp_path, code=1))


@pytest.mark.parametrize("name", ["_annotations.coco", "instances_val2017", "train"])
@pytest.mark.parametrize("content", ["", "\r\n", "\ufeff"])
def test_empty_json_label_file_is_error(fsdet, tmp_path, name, content):
    write_files(tmp_path, {"a.jpg": None, "x.json": format_coco(), "settings.json": content})
    fsdet("check", tmp_path)
    write_files(tmp_path, {f"{name}.json": content})
    (problem,) = json.loads(fsdet("check", tmp_path, "--json", code=1).out)["problems"]
    assert problem["file"].endswith(f"{name}.json")
    assert "It is empty" in problem["message"]


def test_coco_flag_may_be_float(tmp_path):
    files = {"a.jpg": None, "x.json": format_coco(objects=[{"iscrowd": 0.0}, {"iscrowd": 1.0}])}
    assert read_single_sample(write_files(tmp_path, files)).crowd.tolist() == [False, True]


def test_class_name_is_escaped_on_ascii_stdout(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.txt": f"0 {LINE}", "classes.txt": "café"})
    assert "caf\\xe9" in wait_for_exit(start_command(["check", tmp_path], PYTHONIOENCODING="ascii"))


def test_class_list_in_parent_directory_is_ignored(tmp_path):
    write_files(tmp_path, {"classes.txt": "dog", "set/a.jpg": None, "set/a.txt": f"0 {LINE}"})
    assert read_single_sample(tmp_path / "set").labels == ("0",)


def test_listed_yolo_image_without_label_file_is_negative(tmp_path):
    files = {
        "train/a.jpg": None,
        "train/b.jpg": None,
        "test/c.jpg": None,
        "train/a.txt": f"0 {LINE}",
    }
    assert [s.name for s in read_dataset(write_files(tmp_path, files)).samples] == ["a.jpg"]
    write_files(tmp_path, {"data.yaml": "names: [cat]\ntrain: train\ntest: test"})
    labelled = [(s.name, s.labels) for s in read_dataset(tmp_path).samples]
    assert labelled == [("a.jpg", ("cat",)), ("b.jpg", ())]


SPLIT_LAYOUTS = {
    "Roboflow, COCO": lambda s: {f"{s}/a.jpg": None, f"{s}/_annotations.coco.json": format_coco()},
    "COCO": lambda s: {
        f"{s}2017/a.jpg": None,
        f"annotations/instances_{s}2017.json": format_coco(),
    },
    "CVAT": lambda s: {
        f"images/{s}/a.jpg": None,
        f"{s}.xml": format_cvat(attributes=f'name="a.jpg" subset="{s}"'),
    },
    "VOC in a repository": lambda s: {
        f"set/JPEGImages/{s[0]}.jpg": None,
        f"set/Annotations/{s[0]}.xml": format_annotation_xml(format_object_xml("cat", BOX)),
        f"set/ImageSets/Main/{s.removesuffix('id')}.txt": s[0],
    },
    "VoTT": lambda s: {
        f"JPEGImages/{s[0]}.jpg": None,
        f"Annotations/{s[0]}.xml": format_annotation_xml(format_object_xml("cat", BOX)),
        f"ImageSets/Main/my_cat_{s.removesuffix('id')}.txt": f"{s[0]}.jpg 1",
        f"ImageSets/Main/dog_{s.removesuffix('id')}.txt": f"{s[0]}.jpg -1\nt.jpg -1",
    },
    "CSV": lambda s: {
        f"{s}/a.jpg": None,
        f"{s}_labels.csv": f"{CSV_HEADER}\na.jpg,cat,12,10,36,30",
    },
    "Darknet": lambda s: {
        f"{s[0]}/a.jpg": None,
        f"{s[0]}/a.txt": f"0 {LINE}",
        f"{s}.txt": f"/content/data/{s[0]}/a.jpg",
    },
    "Ultralytics": lambda s: {
        f"{s}/images/a.jpg": None,
        f"{s}/labels/a.txt": f"0 {LINE}",
        "data.yaml": "train: ../train/images\nval: /x/valid/images\ntest: gone\nnames: [a]",
    },
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_splits_are_discovered_with_equal_image_names(fsdet, tmp_path, layout):
    write_files(tmp_path, SPLIT_LAYOUTS[layout]("train") | SPLIT_LAYOUTS[layout]("valid"))
    assert LabelSource(tmp_path).splits == ["train", "val"]
    for split in ("train", "val", "valid"):
        parts = read_single_sample(tmp_path, split).path.relative_to(tmp_path).parts
        assert any(part.startswith(split[0]) for part in parts)
    with pytest.raises(UserError, match="Its splits: train, val"):
        read_dataset(tmp_path, "test")
    assert json.loads(fsdet("check", tmp_path, "--json").out)["problems"] == []


JSON_VALUES = strategies.recursive(
    strategies.none() | strategies.floats() | strategies.integers() | strategies.text(max_size=3),
    lambda inner: strategies.lists(inner, max_size=5),
    max_leaves=6,
)
KEYS = ["bbox", "segmentation", "iscrowd", "category_id", "image_id", "attributes"]
TOKENS = strategies.lists(strategies.floats(-2, 2).map(str) | strategies.just("0"), max_size=9)


@given(strategies.dictionaries(strategies.sampled_from(KEYS), JSON_VALUES, max_size=2), TOKENS)
def test_arbitrary_values_yield_valid_boxes_or_problem(tmp_path_factory, changes, tokens):
    for files in (
        {"x.json": format_coco(objects=[changes])},
        {"a.txt": f"0 {LINE}\n0 {' '.join(tokens)}"},
    ):
        dataset = read_dataset(
            write_files(tmp_path_factory.mktemp("any"), {"a.jpg": None, **files})
        )
        boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in dataset.samples)])
        assert (boxes >= 0).all() and (boxes[:, 2:] <= (60, 40)).all()
        assert (boxes[:, 2:] > boxes[:, :2]).all()
        assert len(boxes) or dataset.problems


def test_crowd_is_ignored_in_training_and_scored_as_in_pycocotools(fsdet, tmp_path):
    objects = [{"id": 1, "iscrowd": 0}, {"id": 2, "iscrowd": 1, "bbox": [38, 0, 22, 40]}]
    data = write_files(
        tmp_path / "data",
        {"a.jpg": None, "x.json": format_coco(objects=[o | {"area": 1} for o in objects])},
    )
    assert pad_targets([read_single_sample(data)], ["cat"])[1].tolist() == [[0, IGNORED]]
    scored_boxes = [([40, 2, 5, 5], 0.9), ([0, 0, 5, 5], 0.8), ([12, 10, 24, 17], 0.7)]
    results = [
        {"image_id": 5, "category_id": 7, "bbox": box, "score": score}
        for box, score in scored_boxes
    ]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(results))
    metrics = json.loads(fsdet("evaluate", data, path, "--metric", "coco", "--json").out)
    ground_truth = COCO(data / "x.json")
    ground_truth.dataset["info"] = {}
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert [metrics["AP"], metrics["AP50"]] == pytest.approx(100 * reference.stats[:2])
    assert metrics["AP50"] == pytest.approx(50)


def test_numeric_category_id_is_rejected_for_yolo_labels(fsdet, tmp_path):
    data = write_files(tmp_path / "data", EXPORTS["labelImg, YOLO"])
    result = {"image_id": "a", "category_id": 1, "bbox": [12, 10, 24, 20], "score": 1}
    path = tmp_path / "results.json"
    path.write_text(json.dumps([result]))
    assert "no category_id 1" in fsdet("evaluate", data, path, code=1).err
    path.write_text(json.dumps([result | {"category_id": "cat"}]))
    assert json.loads(fsdet("evaluate", data, path, "--json").out)["AP50"] == pytest.approx(100)


def test_check_draws_boxes_only_outside_data_directory(fsdet, tmp_path):
    data = write_files(tmp_path / "data", EXPORTS["CVAT"])
    Image.new("RGB", (60, 40)).save(data / "images/a.jpg")
    assert "outside the data set" in fsdet("check", data, "--draw", data / "drawn", code=1).err
    fsdet("check", data, "--draw", tmp_path / "drawn")
    with Image.open(tmp_path / "drawn/a.labels.jpg") as drawing:
        ys, xs = (np.array(drawing.convert("L")) > 60).nonzero()
    assert [xs.min(), xs.max(), ys.max()] == pytest.approx([120, 360, 300], abs=3)


def test_train_on_yolo_labels_tests_on_val_split(fsdet, scenes, tmp_path):
    names = sorted({name for s in read_dataset(scenes).samples for name in s.labels})
    data = write_files(tmp_path / "data", {"data.yaml": yaml.safe_dump({"names": names})})
    for voc_split, yolo_split in (("trainval", "train"), ("test", "valid")):
        for sample in read_dataset(scenes, voc_split).samples:
            boxes = sample.boxes / ([sample.width, sample.height] * 2)
            center_boxes = np.hstack(
                [(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]
            )
            lines = [
                " ".join(map(str, [names.index(label), *box]))
                for label, box in zip(sample.labels, center_boxes, strict=True)
            ]
            write_files(data / yolo_split, {f"{sample.path.stem}.txt": "\n".join(lines)})
            (data / yolo_split / sample.name).write_bytes(sample.path.read_bytes())
    assert "is the test set" in fsdet(*build_train_arguments(data, tmp_path / "out")).err
    protocol = read_results(tmp_path / "out")[0]["protocol"]
    assert (protocol["data"], protocol["test_pictures"]) == (["data"], 21)


@pytest.mark.parametrize("location", [".", "coco", "cvat", "yolo", "coco/instances_default.json"])
def test_all_formats_of_one_dataset_yield_same_boxes(shared, location):
    root = shared / "one-set-many-formats"
    expected = read_dataset(root / "voc").samples
    dataset = read_dataset(root / location)
    samples_by_name = {sample.name: sample for sample in dataset.samples}
    assert dataset.problems == []
    assert (
        len(samples_by_name),
        sum(len(sample.labels) for sample in samples_by_name.values()),
    ) == (100, 273)
    for sample in expected:
        actual = samples_by_name[sample.name]
        for label, box in zip(sample.labels, sample.boxes, strict=True):
            candidates = actual.boxes[actual.match_classes([label])]
            assert np.abs(candidates - box).max(axis=1).min() <= 1.001


@pytest.mark.parametrize(
    ("location", "split"),
    [(".", "valid"), ("data.yaml", "val"), ("valid", None), ("valid/labels", None)],
)
def test_aquarium_is_read_despite_stale_absolute_paths(shared, location, split):
    samples = read_dataset(shared / "aquarium" / location, split).samples
    lines = [
        line.split()[0]
        for path in (shared / "aquarium/valid/labels").iterdir()
        for line in path.read_text().splitlines()
    ]
    labels = [label for sample in samples for label in sample.labels]
    assert (len(samples), len(labels), labels.count("shark")) == (50, len(lines), lines.count("4"))


@pytest.mark.parametrize("count", [2, 12])
def test_equal_image_names_are_paired_with_labels_per_directory(tmp_path, count):
    for index in range(count):
        xml = format_annotation_xml(format_object_xml(f"class{index}", (5, 5, 30, 30)))
        write_pair(tmp_path, "1", xml, index, f"images/class{index}", f"labels/class{index}")
    pairs = [(sample.path.parent.name, *sample.labels) for sample in read_dataset(tmp_path).samples]
    assert len(pairs) == count and all(directory == label for directory, label in pairs)
