"""The tables of COCO and of the target-only benchmarks, from edited copies of a stored result."""

import csv
import html
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from fsdet.experiments.reporting import describe_planned_run
from fsdet.report import charts
from fsdet.report.measures import COCO_METRICS
from fsdet.utils.formats import add_header

(STORED_RESULTS,) = Path(__file__).parents[1].glob("stored/0.1/detection/*/results.json")
CDFSOD_SETS = ("ArTaxOr", "clipart1k", "DIOR", "FISH", "NEUDET", "UODD")


def make_results(score, benchmark="coco", dataset=None, config=(), **overrides):
    """Return results with nAP = `score`. Each later metric adds 1, and base classes add 20."""
    results = json.loads(STORED_RESULTS.read_bytes())
    protocol = results["protocol"]
    protocol |= {
        "metric": "coco",
        "folds": benchmark,
        "fold": 1,
        "shots": 10,
        "base_classes": ["kite"],
    }
    protocol |= {"novel_classes": ["cat"], "base_stage": {"sha256": "0"}, "validation_pictures": 0}
    protocol["config"] |= dict(config, benchmark=benchmark, dataset=dataset, novel_classes=None)
    offsets = {"n": 0, "b": 20, "": 10}
    if dataset:
        protocol |= {"dataset": dataset, "data": [dataset], "data_sha256": dataset, "fold": None}
        protocol |= {"base_classes": [], "novel_classes": [f"{dataset}_object"]}
        protocol |= {
            "test_pictures": len(dataset),
            "base_stage": {"sha256": "0", "start": "shipped"},
        }
        offsets = {"n": 0, "": 0}
    protocol |= overrides
    scores = {
        f"{prefix}{metric}": score + offset + index
        for prefix, offset in offsets.items()
        for index, metric in enumerate(COCO_METRICS)
    }
    class_scores = {metric: score + index for index, metric in enumerate(COCO_METRICS)}
    names = protocol["novel_classes"] + protocol["base_classes"]
    scores |= {
        "per_class": dict.fromkeys(names, class_scores),
        "step": 8,
        "model": "model.safetensors",
    }
    results |= {"selected": scores, "last": scores, "base_model": None if dataset else scores}
    return results | {"validation_AP50": {}}


@pytest.fixture
def report(fsdet, tmp_path, monkeypatch):
    """Return a function that reports a sweep. A result without "last" is of an unfinished run."""
    plotted_lines = []
    monkeypatch.setattr(
        charts, "_render_chart", lambda lines, *_, **__: plotted_lines.extend(lines)
    )

    def write_report(all_results):
        directory = tmp_path / "sweeps" / "sweep"
        directory.mkdir(parents=True)
        planned_runs = []
        for index, results in enumerate(all_results):
            planned_runs.append(describe_planned_run(results["protocol"], str(index)))
            if "last" in results:
                (tmp_path / str(index)).mkdir()
                (tmp_path / str(index) / "results.json").write_text(json.dumps(results))
        (directory / "sweep.json").write_text(
            json.dumps(add_header("sweep", {"cells": planned_runs}))
        )
        terminal = " ".join(fsdet("report", directory).out.split())
        names = ("table.md", "table.tex", "report.html", "table.csv")
        markdown, latex, page, table = ((directory / name).read_text("utf-8") for name in names)
        rows = list(csv.DictReader(table.splitlines()))
        return SimpleNamespace(
            terminal=terminal,
            markdown=markdown,
            latex=latex,
            page=page,
            rows=rows,
            lines=plotted_lines,
        )

    return write_report


def select_rows(output, **columns):
    return [row for row in output.rows if columns.items() <= row.items()]


def test_coco_tables_have_all_metrics_beside_quoted_rows(report):
    note = "our <b>split</b> & 5% of it"
    output = report([make_results(10 + 2 * seed, seed=seed, data_note=note) for seed in (0, 1)])
    assert output.markdown.startswith("## Novel AP\n") and "Fold 1" not in output.markdown
    for line in (
        "| COCO 60/20 split | tiny_c4 novel | last | 2 | 11.0 ± 12.7 |",
        "| COCO 60/20 split | DCFS FSOD | quoted |  | 19.5 |",
        "| K | n | nAP | nAP50 | nAP75 | bAP | AP | APs | APm | APl | AR |",
        "| 10 | 2 | " + " ± 12.7 | ".join(f"{x}.0" for x in (11, 12, 13, 31, 21, 24, 25, 26, 27)),
        "| TFA cosine, seed 0 | quoted | 10 |  | 10.0 | n/a | 9.3 | 35.0 | n/a |",
        "| DeFRCN G-FSOD | quoted | 10 |  | 16.8 | n/a | n/a | 34.0 † |",
        "| cat | novel | 2 | 11.0 ± 12.7 |",
        f"The measured rows' data: {html.escape(note)}.",
    ):
        assert line in output.markdown
    assert html.escape(note) in output.page and "<b>" not in output.page
    assert r"\& 5\% of it" in output.latex
    assert "Novel AP selected" in output.terminal and "11.0 ± 12.7" in output.terminal
    assert "<strong>11.0</strong>" in output.page and output.lines[0].points == {10: 11}
    means = select_rows(output, figures="measured", checkpoint="last", **{"class": ""})
    assert len(means) == 21 and select_rows(output, measure="nAR")[0]["mean"] == "17.0"
    assert select_rows(output, system="DeFRCN G-FSOD †", measure="bAP")[0]["mean"] == "34.0"


def test_sets_are_averaged_by_complete_seed_without_base_tables(report):
    all_results = [
        make_results(score + seed, "cdfsod", name, seed=seed, seen_classes=seen_classes)
        for name, score, seen_classes in (("NEUDET", 10, []), ("a/b", 20, ["a/b_object"]))
        for seed in (0, 1, 2)
    ]
    del all_results[-1]["last"]
    output = report(all_results)
    for line in (
        "| NEUDET | tiny_c4 novel | last | 3 | 11.0 ± 2.5 |",
        "| NEUDET | CD-ViTO † | quoted |  | 12.8 |",
        "| Mean of 2 sets | tiny_c4 novel ‡ | last | 3 | 15.5 ± 6.4 (2 of 3) |",
        "| a/b_object | novel ‡ |",
    ):
        assert line in output.markdown
    for text in (output.markdown, output.page, output.terminal):
        assert "trained on boxes of evaluated classes: a/b_object (a/b)" in text
        assert not any(term in text for term in ("Base AP", "bAP", "base classes", "FT-FSOD"))
    assert "on 9 test images" in output.markdown and "the head that fsdet ships" in output.page
    assert {row["dataset"] for row in output.rows} == {"NEUDET", "a/b", "NEUDET+a/b"}
    assert select_rows(output, dataset="a/b")[0]["seen_classes"] == "a/b_object"


def test_cdfsod_means_are_quoted_beside_mean_of_all_six_sets(report):
    output = report([make_results(30, "cdfsod", name, shots=5) for name in CDFSOD_SETS])
    quoted = [
        (row["dataset"].count("+"), row["mean"]) for row in select_rows(output, figures="quoted")
    ]
    assert quoted == [(5, "26.1"), (5, "31.3"), (5, "45.0")]
    assert "| Mean of 6 sets | FT-FSOD | quoted |  | 45.0 |" in output.markdown
    plotted = [line.points for line in output.lines if line.is_quoted]
    assert plotted == [{1: 13.9, 5: 26.1, 10: 29.6}, {1: 34.9, 5: 45.0, 10: 47.9}]


def test_hundred_sets_get_one_row_each_and_few_sections(report):
    output = report([make_results(99 - index, "rf100vl", f"set{index}") for index in range(100)])
    assert output.markdown.count("\n| set") == 100 and output.markdown.count("## ") == 2
    assert "| Mean of 100 sets | tiny_c4 novel | last | 1 | 49.5 |" in output.markdown
    assert "| Mean of 100 sets | SAM 3 † | quoted |  | 36.5 |" in output.markdown
    assert output.latex.count("\nset") == 100 and "Novel AP, continued" in output.latex
    assert output.page.count("<h2>set") == 4 and "<h2>set99," in output.page
    assert len(select_rows(output, measure="APs", checkpoint="last")) == 101


def test_different_data_under_one_set_name_is_not_averaged(report):
    output = report(
        [
            make_results(10 * seed, "odinw", "A", seed=seed, data_sha256=f"v{seed}")
            for seed in (1, 2)
        ]
    )
    assert "| A | tiny_c4 novel data_sha256=v2 | last | 1 | 20.0 |" in output.markdown


def test_differences_are_paired_with_first_system_that_shares_novel_shots(report):
    all_results = []
    for seed, score in enumerate((10, 30, 50, 70)):
        digests = {"novel_shots_sha256": f"novel{seed}", "shots_sha256": f"novel{seed}"}
        all_results += [
            make_results(score, recipe="a", seed=seed, **digests),
            make_results(
                score + seed + 1, recipe="b", seed=seed, **digests | {"shots_sha256": "all"}
            ),
            make_results(score - 1, recipe="older", seed=seed, shots_sha256=f"novel{seed}"),
            make_results(score, recipe="other_shots", seed=seed, novel_shots_sha256="other"),
            make_results(score, recipe="other_data", seed=seed, data_sha256="other", **digests),
        ]
    del all_results[-5]["last"]
    output = report(all_results)
    rows = select_rows(output, figures="paired", measure="nAP", checkpoint="last")
    assert [(row["system"], row["reference"], row["mean"], row["seeds"]) for row in rows] == [
        ("tiny_c4 b", "tiny_c4 a", "2.0", "3 of 4"),
        ("tiny_c4 older", "tiny_c4 a", "-1.0", "3 of 4"),
    ]
    assert float(rows[0]["interval"]) == pytest.approx(4.303 / 3**0.5, abs=1e-3)
    assert "| tiny_c4 b | tiny_c4 a | last | 4 | +2.0 ± 2.5 (3 of 4) |" in output.markdown
    assert r"+2.0 $\pm$ 2.5" in output.latex and "+2.0 ± 2.5" in output.page


@pytest.mark.parametrize("protocol", [{}, {"folds": "standard", "metric": "voc07"}])
def test_every_table_of_validation_scores_states_it_and_quotes_nothing(report, protocol):
    protocol = protocol | {"config": {"eval_split": "validation"}, "validation_pictures": 3}
    output = report([make_results(10, recipe=recipe, **protocol) for recipe in "ab"])
    tables = [*output.markdown.split("## ")[1:], *output.latex.split(r"\begin{table*}")[1:]]
    for text in (*tables, output.page, output.terminal):
        assert "on validation images, not on the test set" in text and "those same images" in text
        assert "TFA" not in text and "test images" not in text
    assert {row["eval_split"] for row in output.rows} == {"validation"}


def test_other_max_dets_is_stated_and_not_paired(report):
    output = report([make_results(10, config={"max_dets": limit}) for limit in (100, 500)])
    for text in (output.markdown, output.latex, output.page, output.terminal):
        assert "maxDets is 500, not 100" in text and "Paired" not in text
    assert {row["max_dets"] for row in select_rows(output, figures="measured")} == {"100", "500"}
