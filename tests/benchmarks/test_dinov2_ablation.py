import csv
import sys

import dinov2_ablation

from helpers import build_dinov2_arguments


def test_each_variant_is_measured_once(scenes, tmp_path, monkeypatch):
    csv_path, overrides = tmp_path / "table.csv", build_dinov2_arguments(scenes, tmp_path)[3:]
    names = [*dinov2_ablation.VARIANTS, "model.class_input=false finetune.flip=false"]
    options = ["--grid", "shots=1", "--training-images", "60", "--only", ",".join(names)]
    options += ["finetune.mining_rounds=1", "finetune.mined_boxes=2"]
    overrides += ["batch_size=2", "finetune.mining_steps=2"]
    monkeypatch.setattr(sys, "argv", ["", "--out", str(csv_path), *options, *overrides])
    for _ in range(2):
        dinov2_ablation.main()
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    assert [row["variant"] for row in rows] == names
    assert {row["shots"] for row in rows} == {"1"}
    checkpoint_paths = tmp_path.glob("ablation/*/*/step_0000008.safetensors")
    variants = dinov2_ablation.VARIANTS.values()
    trained_variants = [variant for variant in variants if variant.stage != "inference"]
    assert len({path.read_bytes() for path in checkpoint_paths}) == 2 + len(trained_variants)
