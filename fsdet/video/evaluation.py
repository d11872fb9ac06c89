"""Episodic evaluation of a method on a novel set."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import Runtime
from fsdet.episodic.classification import Episodes, count_correct_queries
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header
from fsdet.utils.io import PathLike
from fsdet.utils.isolation import isolate_torch_state
from fsdet.video.data.class_splits import find_shared_classes
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, VerifiedClips, list_classes
from fsdet.video.embedding import EncodedClips
from fsdet.video.episodes import Protocol, load_or_create_episodes
from fsdet.video.methods.method import Method
from fsdet.video.models import (
    build_model,
    build_settings,
    get_method_class,
    load_model,
    open_video_runtime,
)

logger = logging.getLogger(__name__)


@dataclass
class EpisodeEvaluator:
    """Evaluates `model` on `test_set`, whose clips are embedded once for all protocols."""

    model: Method
    training_metadata: Mapping[str, Any] | None  # None for the untrained baseline
    dataset_name: str
    test_set: VerifiedClips
    runtime: Runtime
    embeddings: Tensor = field(init=False)

    def __post_init__(self) -> None:
        base_classes = self.training_metadata["classes"] if self.training_metadata else ()
        leaked_classes = find_shared_classes(base_classes, list_classes(self.test_set.clips))
        if leaked_classes:
            raise UserError(
                f"The model was trained on test classes of {self.dataset_name}: "
                f"{', '.join(leaked_classes)}. "
                "Train it with --novel, or pass the same --class-splits to both commands."
            )
        encoded_clips = EncodedClips(self.model, self.test_set, self.runtime)
        encoded_clips.fill_cache()
        self.embeddings = encoded_clips.compute_embeddings()

    def compute_scores(self, episodes: Episodes, protocol: Protocol) -> dict[str, Any]:
        """Return the video_scores document for `episodes`, which were sampled with `protocol`."""
        classes = list_classes(self.test_set.clips)
        accumulator = count_correct_queries(
            self.model, self.embeddings, episodes, classes, self.model.title
        )
        training_metadata = dict(self.training_metadata or {})
        unlabelled_digests = set(training_metadata.pop("unlabelled_tests", ()))
        description = asdict(protocol) | {
            "figures": "measured",
            "method": self.model.name,
            "settings": asdict(self.model.settings),
            "training": training_metadata or None,
            "data": self.dataset_name,
            "data_sha256": self.test_set.compute_digest(),
            "clips": len(self.test_set.clips),
            "clips_seen_unlabelled": len(unlabelled_digests.intersection(self.test_set.digests)),
        }
        accuracy, interval = accumulator.compute_micro_average()
        content = {
            "accuracy": accuracy,
            "interval": interval,
            "episodes": len(episodes),
            "per_class": {
                name: {"accuracy": metric.value, "interval": metric.interval}
                for name, metric in accumulator.compute_per_class(classes).items()
            },
            "protocol": description | describe_runtime(self.runtime),
        }
        return add_header("video_scores", content)


@isolate_torch_state()
def evaluate(
    clips: PathLike,
    method: str | None = None,
    model: PathLike | None = None,
    *,
    split: str = "test",
    class_splits: str | None = None,
    episode_file: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
    **protocol: Any,
) -> dict[str, Any]:
    """Evaluate the trained `model`, or else the untrained `method`, on the directory `clips`.

    Returns what `fsdet video evaluate --json` prints. `settings` overrides the method's settings,
    `episode_file` is read if it exists and else written, and `protocol` has `Protocol`'s fields.
    """
    method_class = get_method_class(method or "protonet")
    test_protocol = Protocol(**protocol)
    untrained_settings = None if model else build_settings(method_class, settings or {})
    dataset = ClipDataset(clips, class_splits)
    test_set = ClipVerifier(decode_all_images=False).verify(dataset.require_clips(split))
    if episode_file:
        episodes = load_or_create_episodes(Path(episode_file).expanduser(), test_set, test_protocol)
    else:
        episodes = list(test_protocol.build_sampler(test_set))
    with open_video_runtime(device, precision) as runtime:
        if untrained_settings:
            logger.info(f"No --model: evaluating {method_class.title} without base training.")
            classifier = build_model(method_class, untrained_settings, runtime)
            training_metadata = None
        else:
            classifier, training_metadata = load_model(model or "", settings or {}, runtime)
        if method and classifier.name != method_class.name:
            raise UserError(f"{model} is a {classifier.title} model, not {method}. Omit --method.")
        evaluator = EpisodeEvaluator(classifier, training_metadata, dataset.name, test_set, runtime)
        return evaluator.compute_scores(episodes, test_protocol)
