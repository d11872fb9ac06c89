"""Test episodes, sampled once and saved, so that all methods are evaluated on the same ones."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fsdet.episodic.sampling import Episode, EpisodeSampler
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header, read_document
from fsdet.utils.io import write_json
from fsdet.video.data.dataset import VerifiedClips

MAX_EPISODES = 1_000_000


@dataclass(frozen=True)
class Protocol:
    """The N-way K-shot evaluation protocol."""

    ways: int = 5
    shots: int = 5
    queries: int = 1  # per class
    episodes: int = 10_000
    seed: int = 0
    sources_apart: bool = True  # no support clip shares its source video with a query

    def build_sampler(self, dataset: VerifiedClips) -> EpisodeSampler:
        """Return the sampler of this protocol's episodes, which index `dataset.clips`."""
        if self.ways < 2:
            raise UserError(f"ways must be at least 2, got {self.ways}.")
        if self.episodes > MAX_EPISODES:
            raise UserError(f"episodes must be at most {MAX_EPISODES:,}, got {self.episodes:,}.")
        return EpisodeSampler(
            [clip.label for clip in dataset.clips],
            dataset.compute_group_ids(by_source=self.sources_apart),
            ways=self.ways,
            shots=self.shots,
            queries=self.queries,
            episodes=self.episodes,
            seed=self.seed,
        )


def load_or_create_episodes(
    path: Path, dataset: VerifiedClips, protocol: Protocol
) -> list[Episode]:
    """Return the episodes in `path`, which must match `dataset` and `protocol`.

    If the file does not exist, the episodes are sampled and written to it first.
    """
    clip_names = [clip.name for clip in dataset.clips]
    parameters = asdict(protocol)
    if not path.exists():
        sampler = protocol.build_sampler(dataset)
        index_lists = [episode.support + episode.query for episode in sampler]
        content = {"protocol": parameters, "clips": clip_names, "episodes": index_lists}
        write_json(path, add_header("video_episodes", content), indent=None)
    document = read_document("video_episodes", path)
    try:
        mismatches = [
            f"{key}={value}"
            for key, value in document["protocol"].items()
            if parameters[key] != value
        ]
        if mismatches:
            raise UserError(
                f"{path} was sampled with {', '.join(mismatches)}. "
                "Pass the same values, or a new file."
            )
        if document["clips"] != clip_names:
            raise UserError(
                f"{path} was sampled from other clips. Pass the same clips, or a new file."
            )
        labels = dict(enumerate(clip.label for clip in dataset.clips))
        episodes = [_parse_episode(indices, labels, protocol) for indices in document["episodes"]]
        if len(episodes) != protocol.episodes:
            raise ValueError(f"expected {protocol.episodes} episodes, got {len(episodes)}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is malformed ({error!r}). Remove it.") from error
    return episodes


def _parse_episode(indices: Any, labels_by_index: dict[int, str], protocol: Protocol) -> Episode:
    """Validate the clip `indices`: the support and then the queries, each ordered by class."""
    labels = [labels_by_index[index] for index in indices]
    classes = list(dict.fromkeys(labels))
    support_labels = [name for name in classes for _ in range(protocol.shots)]
    query_labels = [name for name in classes for _ in range(protocol.queries)]
    has_duplicates = len(set(indices)) < len(indices)
    if labels != support_labels + query_labels or len(classes) != protocol.ways or has_duplicates:
        raise ValueError(f"{indices} is not a valid episode")
    indices = list(map(int, indices))
    return Episode(classes, indices[: len(support_labels)], indices[len(support_labels) :])
