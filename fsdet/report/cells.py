"""The text of table cells: estimates, in one column per K."""

from collections.abc import Sequence

from fsdet.evaluation.estimates import Estimate
from fsdet.report.runs import ScoreGetter
from fsdet.report.study import System
from fsdet.report.tasks import Task


def format_seed_count(estimate: Estimate) -> str:
    """Return "n=3", or "2 of 3" if some of the planned seeds of `estimate` are missing."""
    seed_count = len(estimate.values)
    if seed_count == estimate.trial_count:
        return f"n={seed_count}"
    return f"{seed_count} of {estimate.trial_count}"


def format_estimate(estimate: Estimate, row_seed_count: int, *, is_signed: bool = False) -> str:
    """Format `estimate` as "mean ± interval", and any seed count other than `row_seed_count`."""
    if not estimate.trial_count:
        return "n/a"
    mean = estimate.mean
    text = "missing" if mean is None else format(mean, "+z.1f" if is_signed else ".1f")
    if estimate.interval is not None:
        text += f" ± {estimate.interval:.1f}"
    if not len(estimate.values) == estimate.trial_count == row_seed_count:
        text += f" ({format_seed_count(estimate)})"
    return text


def format_estimate_row(estimates: Sequence[Estimate], *, is_signed: bool = False) -> list[str]:
    """Return the seed count of `estimates`, which is empty if none is defined, then each one."""
    seed_count = max(estimate.trial_count for estimate in estimates)
    texts = [format_estimate(entry, seed_count, is_signed=is_signed) for entry in estimates]
    return [str(seed_count or ""), *texts]


def build_shot_columns(shots: Sequence[int]) -> dict[str, Sequence[int]]:
    """Map each column title to the values of K that it averages: each of `shots`, then all."""
    columns: dict[str, Sequence[int]] = {f"K={shot_count}": [shot_count] for shot_count in shots}
    if len(shots) > 1:
        columns["Mean"] = shots
    return columns


def build_score_header(shots: Sequence[int]) -> list[str]:
    """Return the column titles of `format_score_row` for `shots`."""
    return ["n", *build_shot_columns(shots)]


def format_score_row(
    system: System,
    tasks: Sequence[Task],
    shots: Sequence[int],
    get_score: ScoreGetter,
    *,
    is_signed: bool = False,
) -> list[str]:
    """Return the seed count, then the mean `get_score` of `system` on `tasks` by `shots` column."""
    estimates = [
        system.estimate_mean(tasks, column_shots, get_score)
        for column_shots in build_shot_columns(shots).values()
    ]
    return format_estimate_row(estimates, is_signed=is_signed)
