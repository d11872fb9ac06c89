"""The charts of a study's report, as SVG."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fsdet.report.charts import COLORS, create_figure, render_svg
from fsdet.video.methods import METHODS
from fsdet.video.study.config import RANDOM_WEIGHTS, UNTRAINED
from fsdet.video.study.results import StudyResults

CONTROL_COLORS = {UNTRAINED: "0.65", RANDOM_WEIGHTS: "0.85"}
SAME_DOMAIN_HATCH = "////"
MIN_REGRESSION_POINTS = 3


def _add_bar_axes(
    figure: Figure, groups: Sequence[str], series: Sequence[str], y_label: str
) -> Axes:
    axes = figure.add_subplot(ylabel=y_label, xlim=(-0.6, len(groups) - 0.4), axisbelow=True)
    axes.set_xticks(range(len(groups)), [textwrap.fill(name, 10) for name in groups], fontsize=7)
    axes.grid(axis="y", color="0.92")
    handles = [Patch(color=_get_color(series, name)) for name in series]
    figure.legend(handles, series, loc="outside lower center", ncols=3, fontsize=7)
    return axes


def _get_color(series: Sequence[str], name: str) -> str:
    return CONTROL_COLORS.get(name, COLORS[series.index(name) % len(COLORS)])


def _add_bar(
    axes: Axes, group_index: int, series: Sequence[str], name: str, height: float, **style: Any
) -> None:
    width = 0.8 / len(series)
    x = group_index - 0.4 + width * (series.index(name) + 0.5)
    axes.bar(x, height, width, color=_get_color(series, name), edgecolor="white", **style)


def plot_accuracies(results: StudyResults, novel: str, shots: int) -> bytes | None:
    """Plot the accuracy on `novel` at `shots` by method and base set, if any run is finished."""
    runs = [run for run in results.finished if run.novel == novel and run.shots == shots]
    if not runs:
        return None
    with create_figure(5.2, 3) as figure:
        titles = [METHODS[name].title for name in results.methods]
        axes = _add_bar_axes(figure, titles, results.bases, "Accuracy, %")
        for run in runs:
            group_index = results.methods.index(run.method)
            hatch = SAME_DOMAIN_HATCH if run.is_same_domain else ""
            style = {"yerr": run.scores["interval"], "hatch": hatch}
            _add_bar(axes, group_index, results.bases, run.base, run.scores["accuracy"], **style)
        chance_accuracy = 100 / runs[0].scores["protocol"]["ways"]
        axes.axhline(chance_accuracy, color="0.3", ls=":", lw=1)
        return render_svg(figure)


def plot_distances(results: StudyResults) -> bytes | None:
    """Plot the domain distances in `results` by novel set and base set, if there are any."""
    bases = [base for base in results.bases if results.get_distance(base, results.novels[0])]
    if not bases:
        return None
    with create_figure(5.2, 3) as figure:
        axes = _add_bar_axes(figure, results.novels, bases, "Distance")
        for group_index, novel in enumerate(results.novels):
            for base in bases:
                entry = results.get_distance(base, novel)
                hatch = SAME_DOMAIN_HATCH if novel in base.split("+") else ""
                style = {"yerr": entry["interval"], "hatch": hatch}
                _add_bar(axes, group_index, bases, base, entry["distance"], **style)
        return render_svg(figure)


def plot_accuracy_against_distance(results: StudyResults, method: str, shots: int) -> bytes | None:
    """Plot the accuracy of `method` at `shots` against the distance, given two or more points.

    More points add a regression line, a band over its residuals, and the correlation.
    """
    points = results.list_distance_accuracy_pairs(method, shots)
    if len(points) < 2:
        return None
    distances, accuracies = np.array(points).T
    with create_figure(4.2, 2.7) as figure:
        axes = figure.add_subplot(xlabel="Distance", ylabel="Accuracy, %", ylim=(0, 100))
        axes.plot(distances, accuracies, "o", color=COLORS[1])
        if len(points) >= MIN_REGRESSION_POINTS and np.ptp(distances) and np.ptp(accuracies):
            line = np.polynomial.Polynomial.fit(distances, accuracies, 1)
            residuals = accuracies - line(distances)
            x_range = np.array([distances.min(), distances.max()])
            fitted = line(x_range)
            axes.plot(x_range, fitted, color=COLORS[0])
            lower, upper = fitted + residuals.min(), fitted + residuals.max()
            axes.fill_between(x_range, lower, upper, color=COLORS[0], alpha=0.12, lw=0)
            axes.set_title(f"r = {np.corrcoef(distances, accuracies)[0, 1]:.2f}", loc="right")
        return render_svg(figure)


def plot_class_sizes(results: StudyResults, dataset_name: str) -> bytes:
    """Plot the clip count of each class of `dataset_name`, by split."""
    with create_figure(4.2, 2.2) as figure:
        axes = figure.add_subplot(xlabel="Classes", ylabel="Clips", xticks=[])
        start = 0
        for split, counts_by_class in results.sets[dataset_name].items():
            counts = sorted(counts_by_class.values(), reverse=True)
            if counts:
                axes.bar(range(start, start + len(counts)), counts, label=split)
                start += len(counts)
        figure.legend(loc="outside right upper")
        return render_svg(figure)
