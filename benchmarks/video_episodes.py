"""Evaluation time of each video method, with cached embeddings and with per-episode embedding.

    python benchmarks/video_episodes.py CLIPS --out CSV

Per-episode embedding is timed on the first few episodes and extrapolated. The models are untrained.
"""

import argparse
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fsdet.engine.environment import describe_runtime
from fsdet.engine.runtime import Runtime
from fsdet.episodic.classification import classify_episodes
from fsdet.report.formats import format_csv
from fsdet.utils.io import write_text
from fsdet.utils.logging import stdout_console
from fsdet.video.data.dataset import ClipDataset, ClipVerifier, VerifiedClips
from fsdet.video.embedding import embed_clips
from fsdet.video.episodes import Protocol
from fsdet.video.evaluation import EpisodeEvaluator
from fsdet.video.methods import METHODS
from fsdet.video.methods.method import Method, split_episode
from fsdet.video.models import build_model, open_video_runtime

UNCACHED_EPISODE_COUNT = 3


@torch.no_grad()
def benchmark_method(model: Method, test_set: VerifiedClips, runtime: Runtime) -> dict[str, Any]:
    """Time the evaluation of `model` on `test_set` in both modes, and return the CSV row."""
    start = perf_counter()
    evaluator = EpisodeEvaluator(model, None, "", test_set, runtime)
    evaluator.embeddings.cpu()  # synchronizes with the GPU
    embedding_seconds = perf_counter() - start

    start = perf_counter()
    protocol = Protocol()
    episodes = list(protocol.build_sampler(test_set))
    accuracy = evaluator.compute_scores(episodes, protocol)["accuracy"]
    scoring_seconds = perf_counter() - start

    start = perf_counter()
    timed_episodes = episodes[:UNCACHED_EPISODE_COUNT]
    uncached_predictions = []
    for episode in timed_episodes:
        clips = [test_set.clips[index] for index in episode.support + episode.query]
        embeddings = embed_clips(model.embed, clips, model.transform, runtime)
        support, query = split_episode(embeddings, model.settings)
        uncached_predictions.append(model(support, query).argmax(dim=2).cpu())
    seconds_per_episode = (perf_counter() - start) / UNCACHED_EPISODE_COUNT

    cached_predictions = (
        classify_episodes(model, evaluator.embeddings, timed_episodes).argmax(dim=2).cpu()
    )
    match_count = int((torch.cat(uncached_predictions) == cached_predictions).sum())
    environment = describe_runtime(runtime)
    return {
        "method": model.name,
        "clips": len(test_set.clips),
        "episodes": len(episodes),
        "accuracy": round(accuracy, 2),
        "embedding_seconds": round(embedding_seconds, 1),
        "episodes_seconds": round(scoring_seconds, 1),
        "slow_seconds_per_episode": round(seconds_per_episode, 2),
        "ratio": round(seconds_per_episode * len(episodes) / (embedding_seconds + scoring_seconds)),
        "same_predictions": f"{match_count} of {cached_predictions.numel()}",
        "hardware": environment["hardware"],
        "precision": environment["precision"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clips", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a CSV file")
    arguments = parser.parse_args()
    clips = ClipDataset(arguments.clips).require_clips("test")
    test_set = ClipVerifier(decode_all_images=False).verify(clips)
    rows = []
    with open_video_runtime("auto", "auto") as runtime:
        for method_class in METHODS.values():
            model = build_model(method_class, method_class.defaults, runtime)
            rows.append(benchmark_method(model, test_set, runtime))
            stdout_console.out(rows[-1])
            write_text(arguments.out, format_csv(rows))


if __name__ == "__main__":
    main()
