"""The distance between two domains, in the feature space of an ImageNet ResNet-34."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsdet.data.directories import list_data_files
from fsdet.data.image_formats import is_image_file
from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import Runtime
from fsdet.evaluation.estimates import Estimate
from fsdet.utils.errors import UserError
from fsdet.utils.formats import add_header
from fsdet.utils.io import PathLike
from fsdet.utils.isolation import isolate_torch_state
from fsdet.utils.progress import track
from fsdet.video.data.clips import Clip, is_image
from fsdet.video.data.dataset import ClipDataset, list_classes, parse_base_directories
from fsdet.video.data.layouts import DirectoryIndex, contains_clips
from fsdet.video.data.transforms import ClipTransform
from fsdet.video.embedding import embed_clips
from fsdet.video.methods.method import Settings
from fsdet.video.methods.protonet import ProtoNet
from fsdet.video.models import build_model, build_settings, open_video_runtime

logger = logging.getLogger(__name__)

DEFAULT_FRAME_COUNT = 6
TRIAL_COUNT = 100
CLIPS_PER_TRIAL = 256  # from each domain
MAX_CANDIDATES = 8

Domains = Mapping[str, Sequence[Clip]]  # by data set name


def compute_mean_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the Euclidean distance between the means of `first` and `second`, each [n, D]."""
    return torch.dist(first.mean(dim=0), second.mean(dim=0))


def compute_squared_mmd(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared maximum mean discrepancy of `first` and `second`, each [n, D].

    The kernel is a sum of five Gaussians, so the result is in [0, 10].
    """
    count = len(first)
    pooled = torch.cat([first, second]).double()
    squared_distances = torch.cdist(pooled, pooled).square()
    pair_count = len(pooled) * (len(pooled) - 1)
    bandwidth = (squared_distances.sum() / pair_count).clamp(min=1e-12)
    gaussians = [(-squared_distances / (2**power * bandwidth)).exp() for power in range(-2, 3)]
    kernel = torch.stack(gaussians).sum(dim=0)
    within_domains = kernel[:count, :count].mean() + kernel[count:, count:].mean()
    return within_domains - 2 * kernel[:count, count:].mean()


def sample_balanced_indices(
    class_sizes: Sequence[int], generator: np.random.Generator
) -> np.ndarray:
    """Return class-balanced indices [TRIAL_COUNT, CLIPS_PER_TRIAL] of clips sorted by class.

    `class_sizes` has the clip count of each class.
    """
    sizes = np.array(class_sizes)
    class_starts = sizes.cumsum() - sizes
    classes = generator.integers(len(sizes), size=(TRIAL_COUNT, CLIPS_PER_TRIAL))
    indices: np.ndarray = class_starts[classes] + generator.integers(sizes[classes])
    return indices


def _sample_paths(datasets: Sequence[Sequence[Clip]], seed: Sequence[int]) -> np.ndarray:
    """Return clip paths [TRIAL_COUNT, CLIPS_PER_TRIAL] from the union of `datasets`."""
    paths_by_class: dict[tuple[int, str], list[Path]] = {}
    for dataset_index, clips in enumerate(datasets):
        for clip in clips:
            paths_by_class.setdefault((dataset_index, clip.label), []).append(clip.path)
    all_paths = [path for paths in paths_by_class.values() for path in paths]
    class_sizes = [len(paths) for paths in paths_by_class.values()]
    indices = sample_balanced_indices(class_sizes, np.random.default_rng(seed))
    sampled_paths: np.ndarray = np.array(all_paths, dtype=object)[indices]
    return sampled_paths


def _extract_features(paths: set[Path], settings: Settings, runtime: Runtime) -> dict[Path, Tensor]:
    """Return the feature [D] of each of `paths`. A single image is embedded as one frame."""
    model = build_model(ProtoNet, settings, runtime)
    image_paths = {path for path in paths if is_image(path.name) and not path.is_dir()}
    features: dict[Path, Tensor] = {}
    for frame_count, subset in ((1, image_paths), (settings.frames, paths - image_paths)):
        if not subset:
            continue
        sorted_paths = sorted(subset)
        clips = [Clip(path, "") for path in sorted_paths]
        transform = ClipTransform(frame_count, settings.size)
        embeddings = embed_clips(model.embed, clips, transform, runtime)
        features.update(zip(sorted_paths, embeddings.cpu(), strict=True))
    return features


def measure_distances(
    candidates: Domains,
    novels: Domains,
    overrides: Mapping[str, Any],
    runtime: Runtime,
    metric: Callable[[Tensor, Tensor], Tensor] = compute_mean_distance,
) -> list[dict[str, Any]]:
    """Return the mean `metric` from each union of `candidates` to each of `novels`.

    `overrides` changes the settings of the ResNet. Only the sampled clips are decoded.
    """
    if len(candidates) > MAX_CANDIDATES:
        raise UserError(
            f"Expected at most {MAX_CANDIDATES} base sets, since each union is measured, "
            f"got {len(candidates)}."
        )
    settings = build_settings(ProtoNet, {"frames": DEFAULT_FRAME_COUNT, **overrides})
    base_paths = {}
    for union_size in range(1, len(candidates) + 1):
        for names in combinations(candidates, union_size):
            datasets = [candidates[name] for name in names]
            base_paths["+".join(names)] = _sample_paths(datasets, [settings.seed, 0])
    novel_paths = {
        name: _sample_paths([clips], [settings.seed, 1]) for name, clips in novels.items()
    }
    unique_paths: set[Path] = set()
    for paths in (*base_paths.values(), *novel_paths.values()):
        unique_paths.update(paths.flat)
    features = _extract_features(unique_paths, settings, runtime)

    def gather_features(paths: np.ndarray) -> list[Tensor]:
        """Return [CLIPS_PER_TRIAL, D] for each trial."""
        return [torch.stack([features[path] for path in trial]) for trial in paths]

    trials_by_novel = {name: gather_features(paths) for name, paths in novel_paths.items()}
    results = []
    for base, paths in track(base_paths.items(), "Measuring", len(base_paths)):
        base_trials = gather_features(paths)
        for novel, novel_trials in trials_by_novel.items():
            pairs = zip(base_trials, novel_trials, strict=True)
            estimate = Estimate([float(metric(*pair)) for pair in pairs], TRIAL_COUNT)
            results.append(
                {
                    "base": base,
                    "novel": novel,
                    "distance": estimate.mean,
                    "interval": estimate.interval,
                }
            )
    return results


def read_domain(directory: Path, split: str, class_splits: str | None) -> list[Clip]:
    """Return the clips of `split` in `directory`, or all its images if it contains no clips."""
    if contains_clips(DirectoryIndex(directory)):
        clips = ClipDataset(directory, class_splits).require_clips(split)
        logger.info(f"{directory}: {len(clips):,} clips of {len(list_classes(clips))} classes.")
        return clips
    paths = list(filter(is_image_file, list_data_files(directory)))
    if not paths:
        raise UserError(f"{directory} contains no clips and no images. Pass a data set directory.")
    logger.info(f"{directory}: {len(paths):,} images.")
    return [Clip(path, "") for path in sorted(paths)]


@isolate_torch_state()
def distance(
    base: PathLike | Sequence[PathLike],
    novel: PathLike,
    *,
    kernel: bool = False,
    class_splits: str | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """Rank each union of the `base` directories by its distance to the `novel` directory.

    Returns what `fsdet video distance --json` prints. `kernel` selects the squared maximum mean
    discrepancy, and `settings` overrides the ResNet's settings.
    """
    base_directories = parse_base_directories(base)
    resolved_bases = [directory.resolve() for directory in base_directories]
    has_unique_names = len({directory.name for directory in resolved_bases}) == len(resolved_bases)
    candidates = {}
    for directory in base_directories:
        name = directory.resolve().name if has_unique_names else str(directory)
        candidates[name] = read_domain(directory, "train", class_splits)
    novel_directory = Path(novel).expanduser()
    novel_splits = class_splits if novel_directory.resolve() in resolved_bases else None
    novels = {novel_directory.resolve().name: read_domain(novel_directory, "test", novel_splits)}
    metric = compute_squared_mmd if kernel else compute_mean_distance
    with open_video_runtime(device, precision) as runtime:
        results = measure_distances(candidates, novels, settings or {}, runtime, metric)
    ranking = sorted(results, key=lambda result: result["distance"])
    protocol = {"figures": "measured", "kernel": kernel, "settings": dict(settings or {})}
    content = ranking[0] | {"ranking": ranking, "protocol": protocol | describe_runtime(runtime)}
    return add_header("video_distance", content)
