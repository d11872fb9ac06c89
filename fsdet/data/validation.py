"""The validation set: fixed, class-stratified, and the same for every fold and seed."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from fsdet.structures.samples import Sample
from fsdet.utils.io import compute_json_digest
from fsdet.utils.memory import pause_garbage_collector

DEFAULT_VALIDATION_SIZE = 500


@pause_garbage_collector()
def split_validation(
    samples: Sequence[Sample], size: int = DEFAULT_VALIDATION_SIZE
) -> tuple[list[Sample], list[Sample]]:
    """Split decoded `samples` into training and validation, which gets `size`, or at most 10%.

    Each step selects an image of the class with the smallest selected fraction. Images with a
    duplicate stay in training.
    """
    size = min(size, len(samples) // 10)
    duplicate_counts = Counter(sample.content for sample in samples)
    classes_by_sample = {sample: sample.usable_classes or {""} for sample in samples}
    totals = Counter(name for names in classes_by_sample.values() for name in names)

    # A hash of the stem makes the order independent of the split lists and of library versions.
    ordered = sorted(samples, key=lambda s: (compute_json_digest(s.path.stem), s.content))
    candidates = defaultdict(list)
    for sample in ordered:
        if duplicate_counts[sample.content] == 1:
            for name in classes_by_sample[sample]:
                candidates[name].append(sample)

    selected: set[Sample] = set()
    counts: Counter[str] = Counter()
    while candidates and len(selected) < size:
        name = min(candidates, key=lambda name: (counts[name] / totals[name], totals[name], name))
        sample = candidates[name].pop()
        if not candidates[name]:
            del candidates[name]
        labels = classes_by_sample[sample]
        # Each class keeps at least one training image.
        if sample not in selected and all(counts[label] + 1 < totals[label] for label in labels):
            selected.add(sample)
            counts.update(labels)
    training = [sample for sample in samples if sample not in selected]
    validation = [sample for sample in samples if sample in selected]
    return training, validation
