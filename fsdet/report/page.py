"""The HTML report: a self-contained page without external files, network access or scripts."""

import base64
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fsdet.report import cells, charts, descriptions, findings, result_tables
from fsdet.report.cells import build_score_header, format_score_row
from fsdet.report.fit_summary import list_fit_findings
from fsdet.report.measures import format_measure_title, list_table_measures
from fsdet.report.result_tables import ResultTable
from fsdet.report.runs import Run, ScoreGetter, make_score_getter
from fsdet.report.study import Study, System
from fsdet.report.tables import format_percentage
from fsdet.report.tasks import format_task_title

MAX_SECTIONS_WITH_IMAGES = 8  # each adds about 1 MB to the page
ANALYZED_SET_COUNT = 4  # of a system with many sets
MAX_CONFUSION_MATRIX_CLASSES = 30
MAX_LISTED_CONFUSIONS = 12


@dataclass(frozen=True)
class DiagnosticsSection:
    """The part of a page that shows the diagnostics of `run`."""

    run: Run

    def build_confusion_matrix(self) -> Counter[tuple[str, str]]:
        """Return the detection counts by (true class, predicted class)."""
        classes = self.run.diagnostics["classes"]
        matrix = Counter({(name, name): counts["true"] for name, counts in classes.items()})
        for count, true_class, predicted_class in findings.list_confusions(self.run):
            matrix[true_class, predicted_class] += count
        return matrix

    def read_thumbnail(self, example: Mapping[str, Any]) -> bytes | None:
        """Return the JPEG thumbnail of `example`, or None if the file is missing."""
        for directory in self.run.thumbnail_directories:
            path = directory / f"{Path(example['thumbnail']).stem}.jpg"
            if path.is_file():
                return path.read_bytes()
        return None


@dataclass(frozen=True)
class TaskSection(DiagnosticsSection):
    """The part of a page for one task of `system`. `run` is that task's representative run."""

    system: System

    @property
    def title(self) -> str:
        return f"{format_task_title([self.run.task])}, {self.system.name}"

    def build_class_table(self) -> ResultTable:
        """Return the primary metric of the selected checkpoints, by class and K."""
        return result_tables.build_class_table(self.system, self.run, self.system.checkpoints[0])

    def build_finetuning_table(self) -> ResultTable:
        """Return any base scores before and after fine-tuning, and any half-shot check, by K."""
        system, metric = self.system, self.run.primary_metric
        score_getters: dict[str, ScoreGetter] = {}
        if system.has_base_classes:
            score_getters = {
                f"Base {metric} before fine-tuning": make_score_getter("base_model", f"b{metric}"),
                f"Base {metric} after": make_score_getter("selected", f"b{metric}"),
                "Change": _compute_base_ap_change,
            }
        if any(run.half_shot_check for run in system.finished_runs):
            score_getters |= {
                f"Novel {metric}, all shots": make_score_getter("selected", f"n{metric}"),
                f"Novel {metric}, half of the shots": findings.get_half_shot_score,
            }
        rows = [
            [title, *format_score_row(system, [self.run.task], system.shots, get_score)]
            for title, get_score in score_getters.items()
        ]
        title = descriptions.qualify_title("Effect of fine-tuning", system)
        return ResultTable(title, ["", *build_score_header(system.shots)], rows)

    def plot_validation_charts(self) -> dict[str, bytes | None]:
        """Return the SVG chart of each stage by title. A stage without validation has None."""
        base_stage = self.run.protocol["base_stage"] if self.system.has_base_classes else {}
        base_curves = {"base": (base_stage.get("validation_AP50", {}), base_stage.get("step", 0))}
        finetune_curves = {
            f"K={run.shots}": (run.results["validation_AP50"], run.results["selected"]["step"])
            for run in self.system.finished_runs
            if (run.task, run.seed) == (self.run.task, self.run.seed)
        }
        finetune_title = f"Fine-tuning, seed {self.run.seed}, all of the model's classes"
        return {
            "Base stage, base classes": charts.plot_validation_curves(base_curves),
            finetune_title: charts.plot_validation_curves(finetune_curves),
        }


def _compute_base_ap_change(run: Run) -> float | None:
    before = run.get_score("base_model", f"b{run.primary_metric}")
    after = run.get_score("selected", f"b{run.primary_metric}")
    return None if before is None or after is None else after - before


def _list_tile_measures(system: System) -> list[str]:
    metric = system.primary_metric
    if system.has_base_classes:
        return [f"n{metric}", f"b{metric}", metric]
    return list_table_measures(metric, has_base_classes=False)[:3]


def _list_analyzed_runs(system: System) -> list[Run]:
    """Return the representative run of each task, or of the lowest-scoring among many sets."""
    runs = list(system.representative_runs.values())
    if not system.has_many_sets:
        return runs
    runs.sort(key=lambda run: run.get_score("selected", f"n{run.primary_metric}") or 0)
    return runs[:ANALYZED_SET_COUNT]


def _encode_data_url(content: bytes, image_subtype: str) -> str:
    return f"data:image/{image_subtype};base64,{base64.b64encode(content).decode()}"


@cache
def _get_jinja_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("fsdet.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percentage": format_percentage, "data_url": _encode_data_url}
    environment.globals |= {
        "cells": cells,
        "charts": charts,
        "descriptions": descriptions,
        "findings": findings,
        "result_tables": result_tables,
        "format_measure_title": format_measure_title,
        "format_task_title": format_task_title,
        "list_tile_measures": _list_tile_measures,
        "make_score_getter": make_score_getter,
        "ANALYZED_SET_COUNT": ANALYZED_SET_COUNT,
        "MAX_SECTIONS_WITH_IMAGES": MAX_SECTIONS_WITH_IMAGES,
        "MAX_CONFUSION_MATRIX_CLASSES": MAX_CONFUSION_MATRIX_CLASSES,
        "MAX_LISTED_CONFUSIONS": MAX_LISTED_CONFUSIONS,
    }
    return environment


def render_template(template_name: str, **context: Any) -> str:
    """Return the HTML of the template `template_name`, with `context` as its variables."""
    return _get_jinja_environment().get_template(template_name).render(context)


def render_page(study: Study) -> str:
    """Return the HTML report of `study`, with one section per system and analyzed task."""
    sections = [
        TaskSection(run, system) for system in study.systems for run in _list_analyzed_runs(system)
    ]
    return render_template("page.html", study=study, sections=sections)


def render_fit_page(summary: Mapping[str, Any], thumbnail_directory: Path) -> str:
    """Return the HTML report of `summary`, the content of fit.json.

    The example images are read from `thumbnail_directory`.
    """
    protocol = {"novel_classes": list(summary["classes"]), "base_classes": []}
    run = Run(
        thumbnail_directory.parent,
        settings={},
        fold=None,
        shots=0,
        seed=0,
        results={"protocol": protocol},
        diagnostics=summary["diagnostics"],
        thumbnail_directories=[thumbnail_directory],
    )
    return render_template(
        "fit.html",
        summary=summary,
        section=DiagnosticsSection(run),
        fit_findings=list_fit_findings(summary),
    )
