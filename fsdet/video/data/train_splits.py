"""The clips for base training: a union of base sets, without the novel set's test data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from random import Random
from typing import Any

from fsdet.utils.errors import UserError
from fsdet.utils.io import compute_json_digest
from fsdet.video.data.class_splits import find_shared_classes
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, VerifiedClips, list_classes

HELD_OUT_FRACTION = 1 / 3
MAX_HELD_OUT_CLASSES = 10  # as many as HMDB51 and UCF101 have for validation
MIN_CLASSES = 2


@dataclass(frozen=True)
class HoldOut:
    """How to take validation classes from the training classes of a base set."""

    min_training_classes: int
    shots: int  # of a validation episode
    seed: int

    def choose_classes(self, subset: VerifiedClips) -> set[str]:
        """Return the classes of `subset` to validate on: two or more, or else none."""
        labels = [clip.label for clip in subset.clips]
        groups = set(zip(labels, subset.compute_group_ids(by_source=True), strict=True))
        group_counts = Counter(label for label, _ in groups)
        # Each of these has a support set and a query from different source videos.
        candidates = sorted(label for label, count in group_counts.items() if count > self.shots)
        class_count = min(
            ceil(HELD_OUT_FRACTION * len(group_counts)),
            MAX_HELD_OUT_CLASSES,
            len(group_counts) - self.min_training_classes,
            len(candidates),
        )
        if class_count < MIN_CLASSES:
            return set()
        return set(Random(self.seed).sample(candidates, class_count))


@dataclass(frozen=True)
class TrainSplits:
    """The training, validation and unlabelled clips of one training job."""

    base_names: list[str]
    training: list[VerifiedClips]  # one per base set
    validation: list[VerifiedClips]  # one per base set that has validation clips
    unlabelled: VerifiedClips
    removed_classes: list[str]  # base classes that are also novel test classes
    unlabelled_test_digests: list[str]  # of the novel test clips that are in `unlabelled`
    held_out_classes: Sequence[str] = ()  # training classes that were moved to `validation`

    def compute_digest(self) -> str:
        """Return a digest of the clips in all three splits."""
        splits = (self.training, self.validation, [self.unlabelled])
        digests = [[subset.compute_digest() for subset in split] for split in splits]
        return compute_json_digest(digests)

    def build_metadata(self) -> dict[str, Any]:
        """Return the description of the data that is stored with a trained model."""
        labelled = [clip for subset in self.training + self.validation for clip in subset.clips]
        return {
            "base": "+".join(self.base_names),
            "classes": list_classes(labelled),
            "held_out_classes": list(self.held_out_classes),
            "clips": sum(len(subset.clips) for subset in self.training),
            "data_sha256": self.compute_digest(),
            "unlabelled_clips": len(self.unlabelled.clips),
            "unlabelled_tests": self.unlabelled_test_digests,
        }


def build_train_splits(
    bases: Sequence[ClipDataset],
    novel: ClipDataset | None,
    verifier: ClipVerifier,
    *,
    needs_unlabelled: bool,
    hold_out: HoldOut | None = None,
) -> TrainSplits:
    """Return the clips of `bases`, without the test classes and test clips of `novel`.

    If `needs_unlabelled`, the unlabelled clips are the train and val clips of `novel`, or its
    test clips if it has no others. `hold_out` applies to each base set without validation clips.
    """
    test_set = verifier.verify(novel.require_clips("test") if novel else [])
    test_classes = list_classes(test_set.clips)
    test_digests = set(test_set.digests)
    removed_classes: set[str] = set()

    def exclude_test_data(base: ClipDataset, split: str) -> VerifiedClips:
        clips = base.require_clips(split) if split == "train" else base.find_clips(split)
        shared_classes = find_shared_classes(list_classes(clips), test_classes)
        removed_classes.update(shared_classes)
        verified = verifier.verify([clip for clip in clips if clip.label not in shared_classes])
        pairs = zip(verified.clips, verified.digests, strict=True)
        return verifier.verify([clip for clip, digest in pairs if digest not in test_digests])

    training = [exclude_test_data(base, "train") for base in bases]
    validation = [exclude_test_data(base, "val") for base in bases]
    held_out_classes: list[str] = []
    for index, (base, subset) in enumerate(zip(bases, training, strict=True)):
        classes = list_classes(subset.clips)
        if len(classes) < MIN_CLASSES:
            raise UserError(
                f"{base.directory} has fewer than 2 training classes that are not novel test "
                "classes. Pass another base set, or --class-splits."
            )
        if hold_out and not validation[index].clips:
            validation_classes = hold_out.choose_classes(subset)
            training[index] = subset.select_classes(set(classes) - validation_classes)
            validation[index] = subset.select_classes(validation_classes)
            held_out_classes += sorted(validation_classes)
    unlabelled = verifier.verify([])
    if needs_unlabelled:
        if not novel:
            raise UserError("This method also trains on unlabelled clips. Pass --novel CLIPS.")
        clips = novel.find_clips("train") + novel.find_clips("val") if novel.has_splits else []
        unlabelled = verifier.verify([clip._replace(label="") for clip in clips or test_set.clips])
    return TrainSplits(
        base_names=[base.name for base in bases],
        training=training,
        validation=[subset for subset in validation if subset.clips],
        unlabelled=unlabelled,
        removed_classes=sorted(removed_classes),
        unlabelled_test_digests=sorted(test_digests.intersection(unlabelled.digests)),
        held_out_classes=held_out_classes,
    )
