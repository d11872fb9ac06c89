"""Made-up data sets in the layouts of the published benchmarks."""

import json

import numpy as np

from fsdet.data.folds import COCO_CLASSES, COCO_NOVEL_CLASSES
from helpers import QUICK, TINY_DINOV2, create_noise_image

IMAGE_SIZE = (64, 48)
BASE_CLASSES = ("truck", "kite")
TINY_RESNET = [
    *("model.depth=10", "model.width=8", "model.pretrained=null", "model.anchor_sizes=[16,32]"),
    *("model.train_sizes=[48]", "model.test_size=48", "model.sampled_regions=8"),
    *("model.train_proposals=16", "model.test_proposals=8", "model.pooled_size=2"),
]
TINY_VIT = [
    *(f"model.{key}={value}" for key, value in TINY_DINOV2.items()),
    "model.pretrained=null",
]


def build_coco_document(names, classes, seed, class_names=None, first_id=1, boxes_per_image=4):
    """Give the images `names` random boxes, whose labels cycle through `classes`."""
    generator = np.random.default_rng(seed)
    class_names = class_names or classes
    categories = [{"id": i, "name": name} for i, name in enumerate(class_names, first_id)]
    images, annotations = [], []
    for image_id, name in enumerate(names, 100):
        images.append({"id": image_id, "file_name": name, "width": 64, "height": 48})
        for _ in range(boxes_per_image):
            label = classes[len(annotations) % len(classes)]
            box = [*generator.uniform(0, 24, 2).round(2), *generator.uniform(12, 24, 2).round(2)]
            annotations.append({
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": class_names.index(label) + first_id,
                "bbox": box,
                "area": box[2] * box[3] / 2,
                "iscrowd": 0,
            })  # fmt: skip
    return {"images": images, "annotations": annotations, "categories": categories}


def select_annotations(document, annotations):
    image_ids = {annotation["image_id"] for annotation in annotations}
    images = [image for image in document["images"] if image["id"] in image_ids]
    return document | {"images": images, "annotations": annotations}


def select_first_shots(document, shot_count, category_ids=None):
    annotations = []
    for category_id in category_ids or [category["id"] for category in document["categories"]]:
        of_class = [a for a in document["annotations"] if a["category_id"] == category_id]
        annotations += of_class[:shot_count]
    return select_annotations(document, annotations)


def write_document(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_images(directory, names, seed):
    directory.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        create_noise_image(1000 * seed + index, IMAGE_SIZE).save(directory / name)


def write_coco(root, layout):
    """`layout` is tfa, defrcn, 2014 or 2017. The first two get the shot files of seed 0."""
    classes = [*BASE_CLASSES, *COCO_NOVEL_CLASSES]
    year = 2017 if layout == "2017" else 2014
    documents = {}
    for seed, (split, count) in enumerate({"train": 30, "val": 6}.items()):
        prefix = f"COCO_{split}2014_" if year == 2014 else ""
        names = [f"{prefix}{100 * seed + index:012d}.jpg" for index in range(count)]
        documents[split] = build_coco_document(names, classes, seed, COCO_CLASSES, 1, 6)
        write_images(root / "coco" / f"{split}{year}", names, seed)
        if layout in ("tfa", "defrcn"):
            write_images(root / "coco" / "trainval2014", names, seed)
        path = root / "coco" / "annotations" / f"instances_{split}{year}.json"
        write_document(path, documents[split])
    if layout in ("tfa", "defrcn"):
        write_document(root / "cocosplit/datasplit/trainvalno5k.json", documents["train"])
        write_document(root / "cocosplit/datasplit/5k.json", documents["val"])
        directory = root / "cocosplit" / ("seed0" if layout == "defrcn" else "")
        for name in classes:
            shots = select_first_shots(documents["train"], 2, [COCO_CLASSES.index(name) + 1])
            write_document(directory / f"full_box_2shot_{name}_trainval.json", shots)
    return documents["train"]


def write_target_set(directory, benchmark, classes=("crazing", "dog"), seed=0):
    """Write a set whose 2-shot file labels its images in part. Return that file's content."""
    documents = {}
    for split, count in {"train": 8, "valid": 3, "test": 4}.items():
        if benchmark == "cdfsod" and split == "valid":
            continue
        names = [f"{split}_{index}.jpg" for index in range(count)]
        seed += 10
        documents[split] = document = build_coco_document(names, classes, seed)
        write_images(directory / split, names, seed)
        if benchmark == "cdfsod":
            write_document(directory / "annotations" / f"{split}.json", document)
            continue
        if benchmark == "odinw":
            write_document(directory / split / "annotations_without_background.json", document)
        children = [category | {"supercategory": "all"} for category in document["categories"]]
        categories = [{"id": 0, "name": "all", "supercategory": "none"}, *children]
        roboflow = document | {"categories": categories}
        write_document(directory / split / "_annotations.coco.json", roboflow)
    train = documents["train"]
    shots = select_annotations(train, [train["annotations"][index] for index in (0, 5, 8, 13)])
    paths = {
        "cdfsod": "annotations/2_shot.json",
        "rf100vl": "train/_annotations.coco.json",
        "odinw": "train/fewshot_train_shot2_seed3.json",
    }
    write_document(directory / paths[benchmark], shots)
    return shots


def build_benchmark_arguments(config, root, output, *overrides, command="train"):
    paths = [f"data.root={root}", f"output_dir={output}"]
    steps = ["base.steps=2", "finetune.steps=2"]
    return [command, "--config-file", config, *paths, *QUICK, *steps, *overrides]
