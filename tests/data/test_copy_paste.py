from dataclasses import replace

import numpy as np
from hypothesis import given, strategies
from PIL import Image, ImageDraw

from fsdet.data.copy_paste import MAX_COPIES, sample_copy_paste
from fsdet.data.transforms import ImageTransform
from helpers import make_sample

COLORS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
RESIZE = ImageTransform((0, 0, 400, 300), (224, 224))


def make_scene(*boxes):
    sample = replace(make_sample("p", list(COLORS), boxes), width=400, height=300)
    image = Image.new("RGB", (400, 300))
    for name, (x1, y1, x2, y2) in zip(sample.labels, boxes, strict=True):
        ImageDraw.Draw(image).rectangle([x1, y1, x2 - 1, y2 - 1], COLORS[name])
    return sample, image


@given(strategies.integers(0, 999), strategies.booleans(), strategies.integers(0, 250))
def test_transformed_boxes_match_transformed_pixels(seed, flipped, top):
    sample, image = make_scene([0, top, 40, top + 50], [200, 100, 250, 130])
    transform = sample_copy_paste(RESIZE, sample, flipped, np.random.default_rng(seed))
    output = transform.apply_sample(sample)
    pixels = np.array(transform.apply_image(image))
    assert 0 < len(transform.copies) <= MAX_COPIES and len(output.difficult) == len(output.labels)
    outside = np.ones((224, 224), bool)
    for x1, y1, x2, y2 in np.concatenate([output.boxes, output.ignored]).round().astype(int):
        outside[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
    assert pixels[outside].max() < 128
    # A later copy may cover a part of an earlier box.
    for name, (x1, y1, x2, y2) in zip(output.labels, output.boxes.round().astype(int), strict=True):
        inside = pixels[y1:y2, x1:x2, np.argmax(COLORS[name])]
        assert (inside > 128).mean() > 0.3


def test_jitter_shrinks_and_enlarges_objects_equally_often():
    sample, _ = make_scene([150, 100, 250, 200], [0, 0, 300, 300])
    generator = np.random.default_rng(0)
    resized_width = 100 * 224 / 400
    transforms = [sample_copy_paste(RESIZE, sample, False, generator) for _ in range(200)]
    boxes = [transform.apply_sample(sample).boxes[0] for transform in transforms]
    assert 0.4 < np.mean([x2 - x1 < resized_width for x1, _, x2, _ in boxes]) < 0.6


def test_large_and_difficult_objects_are_not_copied():
    sample, _ = make_scene([0, 0, 200, 200], [300, 200, 340, 240])
    sample = replace(sample, difficult=np.array([False, True]))
    assert not sample_copy_paste(RESIZE, sample, False, np.random.default_rng(0)).copies
