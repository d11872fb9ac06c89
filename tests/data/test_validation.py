from collections import Counter
from dataclasses import replace

from hypothesis import given, strategies

from fsdet.data.formats.dataset import read_dataset
from fsdet.data.validation import split_validation
from fsdet.structures.samples import list_class_names
from helpers import make_sample

IMAGES = strategies.lists(
    strategies.tuples(
        strategies.lists(strategies.sampled_from("abcd")), strategies.integers(0, 90)
    ),
    min_size=10,
    max_size=60,
)


@given(IMAGES)
def test_validation_is_small_deterministic_and_disjoint_from_training(images):
    samples = [
        make_sample(f"p{index}", labels, content=f"c{content_id}")
        for index, (labels, content_id) in enumerate(images)
    ]
    training, validation = split_validation(samples)
    assert Counter(training + validation) == Counter(samples)
    assert len(validation) <= len(samples) // 10
    assert not {s.content for s in training} & {s.content for s in validation}
    assert list_class_names(training) == list_class_names(samples)
    assert set(validation) == set(split_validation(samples[::-1])[1])


def test_validation_has_about_a_tenth_of_each_voc_class(unpacked):
    dataset = read_dataset(
        unpacked("voc-annotations") / "VOC2007", "trainval", require_images=False
    )
    samples = [
        replace(sample.filter_boxes(~sample.difficult), content=sample.name)
        for sample in dataset.samples
    ]
    _, validation = split_validation(samples)
    totals = Counter(name for sample in samples for name in set(sample.labels))
    selected = Counter(name for sample in validation for name in set(sample.labels))
    assert len(validation) == 500
    assert all(0.09 < selected[name] / total < 0.12 for name, total in totals.items())
