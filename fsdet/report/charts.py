"""Line charts, rendered as SVG."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fsdet.report.descriptions import format_system_label, qualify_title
from fsdet.report.measures import format_measure_title
from fsdet.report.published import PLOTTED_METHODS
from fsdet.report.quoted import list_quoted_results
from fsdet.report.runs import make_score_getter
from fsdet.report.study import System
from fsdet.report.tasks import Task

COLORS = ["#c2410c", "#1d6fb8", "#2f855a", "#7c3aed", "#a16207", "#be185d"]
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "legend.frameon": False,
    "legend.columnspacing": 0.8,
    "text.parse_math": False,  # a name may contain $
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has glyphs that matplotlib's font lacks
    "svg.hashsalt": "fsdet",  # makes the SVG deterministic
}


@dataclass(frozen=True)
class Line:
    """One data series of a chart."""

    name: str
    points: Mapping[int, float]  # x to y
    intervals: Sequence[float] | None = None  # the half-width of each point's error bar
    marked_x: int = -1  # the point that is marked with a star
    is_quoted: bool = False  # a published result, which is drawn in gray


def plot_ap_by_shots(systems: Sequence[System], tasks: Sequence[Task]) -> bytes | None:
    """Plot the last checkpoints' headline on `tasks` against K, with one line per system.

    The `systems` share their primary metric. Returns SVG, or None below two points.
    """
    measure = f"n{systems[0].primary_metric}"
    get_score = make_score_getter("last", measure)
    lines = []
    for system in systems:
        points, intervals = {}, []
        for shot_count in system.shots:
            estimate = system.estimate_mean(tasks, [shot_count], get_score)
            if estimate.mean is not None:
                points[shot_count] = estimate.mean
                intervals.append(estimate.interval or 0)
        if points:
            lines.append(Line(format_system_label(system, tasks), points, intervals))
    shots = {shot_count for system in systems for shot_count in system.shots}
    for quoted in list_quoted_results(systems, tasks):
        points = {
            shot_count: quoted.compute_mean(measure, [shot_count]) or 0
            for shot_count in quoted.scores.get(measure, ())
        }
        # Without a common K, the table below has neither its row nor the note on its protocol.
        if quoted.name in PLOTTED_METHODS and shots & points.keys():
            lines.append(Line(f"{quoted.name} (quoted)", points, is_quoted=True))
    if sum(len(line.points) for line in lines) < 2:
        return None
    y_label = qualify_title(format_measure_title(measure), systems[0])
    return _render_chart(lines, "Shots per class, K", y_label, is_shot_axis=True)


def plot_validation_curves(
    curves: Mapping[str, tuple[Mapping[str, float | None], int]],
) -> bytes | None:
    """Plot `curves`, which maps a name to its validation AP50 by step and its selected step.

    Returns SVG, or None if no curve has a score.
    """
    lines = []
    for name, (scores, selected_step) in curves.items():
        points = {int(step): score for step, score in scores.items() if score is not None}
        if points:
            lines.append(Line(name, points, marked_x=selected_step))
    return _render_chart(lines, "Step (★ selected)", "Validation AP50") if lines else None


def _render_chart(
    lines: Sequence[Line], x_label: str, y_label: str, *, is_shot_axis: bool = False
) -> bytes:
    names = [textwrap.fill(line.name, 60) for line in lines]
    legend_column_count = 5 if max(map(len, names)) < 6 else 1
    with create_figure(4.2, 2.7 + 0.18 * len(names) / legend_column_count) as figure:
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        handles = [_plot_line(axes, line, index) for index, line in enumerate(lines)]
        axes.grid(axis="y", color="0.92")
        if is_shot_axis:
            axes.set_xticks(sorted({x for line in lines for x in line.points}))
            axes.set_ylim(0, min(axes.get_ylim()[1], 100))
        else:
            # A range of at least 5 AP points keeps noise from looking like a trend.
            y_min, y_max = axes.get_ylim()
            axes.set_ylim(min(y_min, max(y_max - 5, 0)), y_max)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if len(lines) > 1 or is_shot_axis:
            figure.legend(handles, names, loc="outside lower center", ncols=legend_column_count)
        return render_svg(figure)


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of `width` × `height` inches, with `STYLE` active inside the context."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield Figure((width, height), layout="constrained")


def render_svg(figure: Figure) -> bytes:
    """Return `figure` as SVG, without a date or other metadata."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
    return buffer.getvalue()


def _plot_line(axes: Axes, line: Line, index: int) -> Line2D:
    x_values = list(line.points)
    y_values = list(line.points.values())
    if line.is_quoted:
        styles = ("--", ":") if len(x_values) > 1 else ("x", "+")
        return axes.plot(x_values, y_values, styles[index % 2], color="0.45")[0]
    (handle,) = axes.plot(x_values, y_values, ".-")
    color = handle.get_color()
    if line.intervals:
        axes.errorbar(x_values, y_values, line.intervals, fmt="none", color=color, capsize=3)
    if line.marked_x in line.points:
        axes.plot(line.marked_x, line.points[line.marked_x], "*", color=color, markersize=12)
    return handle
