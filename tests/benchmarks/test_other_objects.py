"""The comparison of `finetune.other_objects`, at a tiny size."""

import other_objects

from helpers import build_train_arguments


def test_each_policy_is_scored(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(other_objects, "SEEDS", (0,))
    monkeypatch.setattr(other_objects, "SHOT_COUNTS", (1,))
    _, _, config_file, *overrides = build_train_arguments(scenes, tmp_path)
    _, *lines = other_objects.compare_policies(config_file, overrides)
    rows = [line.split(",") for line in lines]
    assert [row[0] for row in rows] == ["unknown", "background", "ignore"]
    assert all(0 <= float(score) <= 100 for row in rows for score in row[3:])
