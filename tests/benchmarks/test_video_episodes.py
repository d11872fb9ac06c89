from functools import partial

import torch
import video_episodes

from fsdet.engine.runtime import Runtime
from fsdet.video.data.dataset import ClipDataset, ClipVerifier
from fsdet.video.episodes import Protocol
from video_helpers import ORDERS, build_tiny_model, write_corner_order_clips


def test_cached_and_uncached_embeddings_give_same_predictions(tmp_path, monkeypatch):
    monkeypatch.setattr(video_episodes, "Protocol", partial(Protocol, 3, 1, episodes=20))
    clips = ClipDataset(write_corner_order_clips(tmp_path, ORDERS[:3], 2)).require_clips("test")
    test_set = ClipVerifier(decode_all_images=False).verify(clips)
    model = build_tiny_model("transfer")
    row = video_episodes.benchmark_method(model, test_set, Runtime(torch.device("cpu")))
    assert row["same_predictions"] == "9 of 9"
    assert row["episodes"] == 20
