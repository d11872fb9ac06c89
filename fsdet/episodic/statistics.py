"""Metrics over episodes, with 95% confidence intervals. Accuracy and IoU are ratios of sums."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fsdet.evaluation.estimates import Estimate


class MetricValue(NamedTuple):
    """A metric and its confidence interval, in percent. Either is None with too few episodes."""

    value: float | None
    interval: float | None  # the half-width

    def __str__(self) -> str:
        interval_text = "" if self.interval is None else f" ± {self.interval:.1f}"
        return "n/a" if self.value is None else f"{self.value:.1f}{interval_text}"


@dataclass(frozen=True)
class EpisodeCounts:
    """The terms of a ratio metric, for each of E episodes and C classes.

    For accuracy they are the correct and total query counts, and for IoU intersections and unions.
    """

    numerators: np.ndarray  # [E, C]
    denominators: np.ndarray  # [E, C]

    @classmethod
    def from_episodes(
        cls,
        classes: Sequence[str],
        episode_classes: Sequence[Sequence[str]],
        numerators: np.ndarray,
        denominators: ArrayLike,
    ) -> Self:
        """Scatter `numerators` and `denominators` [E, N] into one column for each of `classes`.

        `episode_classes` [E, N] has the class name of each value.
        """
        class_to_index = {name: index for index, name in enumerate(classes)}
        columns = np.array([[class_to_index[name] for name in names] for names in episode_classes])
        numerator_table, denominator_table = np.zeros((2, len(columns), len(classes)))
        np.put_along_axis(numerator_table, columns, numerators, axis=1)
        np.put_along_axis(denominator_table, columns, denominators, axis=1)
        return cls(numerator_table, denominator_table)

    def compute_macro_average(self) -> MetricValue:
        """Return the mean of the classes' ratios, with its interval by the delta method."""
        is_sampled = self.denominators.any(axis=0)
        if not is_sampled.any():
            return MetricValue(None, None)
        numerators = self.numerators[:, is_sampled]
        denominators = self.denominators[:, is_sampled]
        ratios = numerators.sum(axis=0) / denominators.sum(axis=0)
        residuals = numerators - ratios * denominators
        influences = (residuals / denominators.mean(axis=0)).mean(axis=1)
        interval = None
        # A class's variance cannot be estimated from one episode.
        if (denominators > 0).sum(axis=0).min() > 1:
            interval = Estimate((100 * influences).tolist(), len(numerators)).interval
        return MetricValue(100 * float(ratios.mean()), interval)

    def compute_micro_average(self) -> MetricValue:
        """Return the micro average: the ratio of the sums over all classes."""
        numerators = self.numerators.sum(axis=1, keepdims=True)
        denominators = self.denominators.sum(axis=1, keepdims=True)
        return EpisodeCounts(numerators, denominators).compute_macro_average()

    def compute_per_class(self, classes: Sequence[str]) -> dict[str, MetricValue]:
        """Return the ratio of each column, under its name in `classes`."""
        per_class = {}
        columns = zip(classes, self.numerators.T, self.denominators.T, strict=True)
        for name, numerators, denominators in columns:
            class_counts = EpisodeCounts(numerators[:, None], denominators[:, None])
            per_class[name] = class_counts.compute_macro_average()
        return per_class


def average_metrics(metrics: Sequence[MetricValue]) -> MetricValue:
    """Return the mean of `metrics` from independent episodes, such as those of different folds."""
    values, intervals = zip(*metrics, strict=True)
    return MetricValue(
        None if None in values else fmean(values),
        None if None in intervals else math.hypot(*intervals) / len(metrics),
    )
