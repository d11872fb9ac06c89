import csv
import sys

import own_classes

from fsdet.cli.main import main
from helpers import use_tiny_start_model, write_squares


def test_csv_has_one_row_per_seed(tmp_path, monkeypatch):
    use_tiny_start_model(monkeypatch, 4)
    monkeypatch.setattr(own_classes.subprocess, "run", lambda argv, check: main(argv[3:]))
    write_squares(tmp_path / "data/train", count=4)
    write_squares(tmp_path / "data/test", count=2, seed=50)
    csv_path = tmp_path / "table.csv"
    for seeds in ("0", "0,1"):
        argv = [tmp_path / "data", "--out", csv_path, "--shots", 2, "--seeds", seeds, "--longer", 0]
        monkeypatch.setattr(sys, "argv", ["", *map(str, argv)])
        own_classes.main()
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    assert [(row["seed"], row["split"], row["pictures"]) for row in rows] == [
        (seed, "test", "2") for seed in "01"
    ]
