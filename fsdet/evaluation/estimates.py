"""The mean over repeated trials, with its confidence interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Estimate:
    """The `values` of the finished trials, out of `trial_count` trials in total."""

    values: Sequence[float]
    trial_count: int

    @property
    def mean(self) -> float | None:
        """The mean of `values`, or None if there are none."""
        return fmean(self.values) if self.values else None

    @property
    def interval(self) -> float | None:
        """The half-width of the mean's 95% Student's t interval, or None below two `values`."""
        count = len(self.values)
        if count < 2:
            return None
        from scipy.special import stdtrit  # slow to import, and not needed for a single run

        return float(stdtrit(count - 1, 0.975)) * stdev(self.values) / math.sqrt(count)
