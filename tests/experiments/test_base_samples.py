import pytest

from fsdet.data.folds import Fold
from fsdet.experiments.base_model import select_base_samples
from helpers import make_sample


@pytest.mark.parametrize(
    ("novel_objects", "names"),
    [("background", ["base", "both", "none"]), ("drop", ["base", "none"])],
)
def test_base_samples_contain_no_novel_label(novel_objects, names):
    labels = {"base": ["dog"], "both": ["cow", "dog"], "novel": ["cow"], "none": []}
    samples = [make_sample(name, classes) for name, classes in labels.items()]
    kept = select_base_samples(samples, Fold(("dog",), ("cow",)), novel_objects)
    assert [sample.path.stem for sample in kept] == names
    assert all("cow" not in sample.labels and not len(sample.ignored) for sample in kept)
