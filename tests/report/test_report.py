import csv
import json
import re
import shutil
from xml.sax.saxutils import escape

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from fsdet.cli.main import main
from helpers import build_train_arguments, read_results

MARKUP_NAMES = {
    "red_disc": "<b>x</b>",
    "blue_star": "=1+1",
    "red_star": "a_b&c",
    "red_ring": "[猫]$|%",
}


@pytest.fixture(scope="module")
def markup_sweep(scenes, tmp_path_factory):
    """A sweep on classes whose names contain markup. Its data set is deleted afterwards."""
    root = tmp_path_factory.mktemp("odd")
    data = shutil.copytree(scenes, root / "data")
    for label_path in data.glob("VOC2007/Annotations/*.xml"):
        text = label_path.read_text()
        for old, new in MARKUP_NAMES.items():
            text = text.replace(old, escape(new))
        label_path.write_text(text, encoding="utf-8")
    overrides = ["novel_classes=<b>x</b>,=1+1,a_b&c", "shots=1,2", "half_shot_check=true"]
    assert main(["sweep", *build_train_arguments(data, root / "out", *overrides)[1:]]) == 0
    shutil.rmtree(data)
    (directory,) = root.glob("out/sweeps/*")
    return directory


@pytest.fixture
def copy_run(finished, tmp_path):
    """Return a function that copies one result with a different `score`, config and protocol."""
    results, _ = read_results(finished)

    def copy_results(score, name=None, config=(), **protocol):
        copied = json.loads(json.dumps(results))
        copied["protocol"] |= {"folds": "standard", "fold": 1, "shots": 5} | protocol
        copied["protocol"]["config"] |= dict(config, novel_classes=None)
        copied["last"]["nAP50"] = copied["selected"]["nAP50"] = score
        directory = tmp_path / (name or str(len(list(tmp_path.iterdir()))))
        directory.mkdir()
        (directory / "results.json").write_text(json.dumps(copied))
        return directory

    return copy_results


def read_last_checkpoint_rows(directory):
    table = (directory / "overview/table.md").read_text().partition("## Base")[0]
    return [line for line in table.splitlines() if "| last |" in line or "30 seeds" in line]


@pytest.mark.parametrize("width", [1280, 360])
def test_page_is_self_contained_fits_viewport_and_escapes_names(
    chromium, markup_sweep, finished, tmp_path, width
):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        for directory in (read_results(finished)[1], markup_sweep):
            page_path = shutil.copy(directory / "report.html", tmp_path / "page.html")
            page = browser.new_page(viewport={"width": width, "height": 800})
            events = []
            page.on("request", lambda request, events=events: events.append(request.url))
            page.on("console", lambda message, events=events: events.append(message.text))
            page.goto(page_path.as_uri())
            assert events == [page_path.as_uri()]
            page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert len(widths) > 10 and all(widths)
            assert page.locator(".tile strong").first.bounding_box()["y"] < 400
            assert page.locator(".examples rect").count() > 10
        text = page.inner_text("body")
        assert all(name in text for name in MARKUP_NAMES.values()) and not page.locator("b").count()
        assert "Half-shot check" in text


def test_names_are_escaped_in_csv_latex_and_markdown(markup_sweep):
    with (markup_sweep / "table.csv").open(encoding="utf-8", newline="") as file:
        names = {row["class"] for row in csv.DictReader(file)}
    assert {"<b>x</b>", "'=1+1", "a_b&c"} <= names and "=1+1" not in names
    latex = (markup_sweep / "table.tex").read_text(encoding="utf-8")
    for name in (r"\textless{}b\textgreater{}x", r"a\_b\&c", r"{[}猫]\$\textbar{}\%"):
        assert f"\n{name}" in latex
    for columns, body in re.findall(r"begin{tabular}{(\w+)}(.*?)\\end", latex, re.DOTALL):
        rows = [line for line in body.splitlines() if "\\\\" in line]
        assert {row.count(" & ") + 1 for row in rows} == {len(columns)}
    markdown = (markup_sweep / "table.md").read_text(encoding="utf-8")
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert all(f"<td>{escape(name)}</td>" in page for name in MARKUP_NAMES.values())


def test_report_rebuilds_identical_files_without_dataset(fsdet, markup_sweep, finished, tmp_path):
    sweep = (
        shutil.copytree(markup_sweep.parents[1], tmp_path / "sweep") / "sweeps" / markup_sweep.name
    )
    run = shutil.copytree(read_results(finished)[1], tmp_path / read_results(finished)[1].name)
    for directory, argument in ((sweep, sweep), (sweep, tmp_path / "sweep"), (run, run)):
        paths = [directory / "report.html", *directory.glob("table.*")]
        before = [path.read_bytes() for path in paths]
        for path in paths:
            path.unlink()
        fsdet("report", argument)
        assert [path.read_bytes() for path in paths] == before


def test_findings_match_stored_metrics(fsdet, copy_run):
    directory = copy_run(50)
    results = json.loads((directory / "results.json").read_text())
    for checkpoint, mean, class_score in (("base_model", 80, 70), ("selected", 75, 60)):
        results[checkpoint]["bAP50"] = mean
        results[checkpoint]["per_class"]["red_star"]["AP50"] = class_score
    (directory / "results.json").write_text(json.dumps(results))
    counts = {"objects": 50, "proposed": 8, "true": 5, "miss": 40, "fires_on": {"red_star": 9}}
    counts |= {"wrong_class": 9, "poor_box": 2, "background": 1}
    curve = {"highest_recall": 10, "precisions": [100, 50]}
    diagnostics = {"format": "fsdet.diagnostics", "version": 1}
    diagnostics["classes"] = {"red_disc": counts | curve}
    diagnostics["examples"] = {kind: [] for kind in ("best", "worst", "missed", "shots")}
    (directory / "diagnostics.json").write_text(json.dumps(diagnostics))
    fsdet("report", directory)
    page = (directory / "report.html").read_text(encoding="utf-8")
    for finding in (
        "The proposals miss 84% of the red_disc objects",
        "75% are “wrong class”",
        "miss 80% of novel objects",
        "red_star is detected as red_disc (9×)",
        "degrades the base classes: AP50 goes from 80.0 to 75.0",
        "red_star loses 10.0 points",
    ):
        assert finding in page


def test_sweep_directory_without_runs_is_rejected(fsdet, markup_sweep, tmp_path):
    sweep_copy = shutil.copytree(markup_sweep, tmp_path / "a/b")
    assert "no finished" in fsdet("report", sweep_copy, code=1).err
    assert (sweep_copy / "table.md").read_bytes() == (markup_sweep / "table.md").read_bytes()


def test_mean_over_folds_uses_only_complete_seeds(fsdet, copy_run, tmp_path):
    for fold in (1, 2, 3, 4):
        for seed in (0, 1, 2)[: 2 if fold == 4 else 3]:
            copy_run(10 * fold + seed, fold=fold, seed=seed)
    fsdet("report", tmp_path)
    assert read_last_checkpoint_rows(tmp_path)[-4:] == [
        "| Fold 4 | tiny_c4 novel | last | 2 | 40.5 ± 6.4 |",
        "| Mean of folds 1, 2, 3 | tiny_c4 novel | last | 3 | 21.0 ± 2.5 |",
        "| Mean of folds 1, 2, 3 | TFA cosine, 30 seeds | quoted |  | 40.9 |",
        "| Mean of folds 1, 2, 3, 4 | tiny_c4 novel | last | 2 | 25.5 ± 6.4 |",
    ]


@pytest.mark.parametrize(
    ("change", "expected_setting"),
    [
        ({"metric": "voc12"}, "metric=voc12"),
        ({"folds": "tvmonitor"}, "folds=tvmonitor"),
        ({"data_sha256": "other"}, "data_sha256=other"),
        ({"config": {"batch_size": 2}}, "batch_size=2"),
    ],
)
def test_different_protocols_are_not_averaged(fsdet, copy_run, tmp_path, change, expected_setting):
    copy_run(10, seed=0, config={"output_dir": "elsewhere", "device": "cuda"})
    copy_run(20, seed=1)
    copy_run(90, seed=2, **change)
    assert "not averaged" in fsdet("report", tmp_path).out
    rows = read_last_checkpoint_rows(tmp_path)
    assert any(expected_setting in row and "| 1 | 90.0 |" in row for row in rows)
    assert any(expected_setting not in row and "| 2 | 15.0 ± 63.5 |" in row for row in rows)


def test_duplicate_and_malformed_results_are_rejected(fsdet, copy_run, tmp_path):
    assert "no finished run" in fsdet("report", tmp_path, code=1).err
    first, second = copy_run(10), copy_run(20)
    stderr = fsdet("report", tmp_path, code=1).err
    assert str(first) in stderr and str(second) in stderr
    (second / "results.json").write_text('{"format": "fsdet.results", "version": 1}')
    assert str(second) in fsdet("report", tmp_path, code=1).err


@pytest.mark.parametrize(
    ("half_score", "expected_text"), [(49, "AP hardly drops"), (40, "does learn")]
)
def test_half_shot_finding_depends_on_ap_drop(fsdet, copy_run, half_score, expected_text):
    directory = copy_run(50)
    (directory / "half_shots-0").mkdir()
    check = {"format": "fsdet.half_shot_check", "version": 1, "shots": 2}
    check["selected"] = {"nAP50": half_score}
    (directory / "half_shots-0/check.json").write_text(json.dumps(check))
    assert expected_text in fsdet("report", directory).out
    assert expected_text in (directory / "report.html").read_text()
