"""Paired differences between systems that were fine-tuned on the same shots.

The choice of shots causes much of the variance between seeds, and cancels in such a difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fsdet.report.runs import Run, ScoreGetter
from fsdet.report.study import System

SCORING_SETTINGS = ("data_sha256", "metric", "max_dets", "eval_split")


@dataclass(frozen=True)
class Comparison:
    """The runs of `system` that are paired with a run of `reference`."""

    system: System
    reference: System

    def make_difference_getter(self, checkpoint: str, measure: str) -> ScoreGetter:
        """Return a function that gives a run's `measure` at `checkpoint`, minus its partner's."""

        def compute_difference(run: Run) -> float | None:
            score = run.get_score(checkpoint, measure)
            reference_score = self.reference.runs[run.key].get_score(checkpoint, measure)
            return None if score is None or reference_score is None else score - reference_score

        return compute_difference

    @property
    def measures(self) -> list[str]:
        """The compared measures: the novel and any base mean of the primary metric."""
        prefixes = "nb" if self.system.has_base_classes else "n"
        return [f"{prefix}{self.system.primary_metric}" for prefix in prefixes]


def list_comparisons(systems: Sequence[System]) -> list[Comparison]:
    """Compare each of `systems` with the first reference that shares shots with it.

    A system that shares shots with no earlier reference becomes one.
    """
    references: list[System] = []
    comparisons = []
    for system in systems:
        for reference in references:
            paired_system = _select_paired_runs(system, reference)
            if paired_system.finished_runs:
                comparisons.append(Comparison(paired_system, reference))
                break
        else:
            references.append(system)
    return comparisons


def _select_paired_runs(system: System, reference: System) -> System:
    runs = {}
    for key, run in system.runs.items():
        partner = reference.runs.get(key)
        if partner is None:
            continue
        if not partner.results:
            runs[key] = partner  # so that the pair counts as missing
        elif not run.results or _are_paired(run, partner):
            runs[key] = run
    return System(system.name, system.settings, runs)


def _are_paired(run: Run, partner: Run) -> bool:
    """Return whether two finished runs have the same novel shots, and were scored alike."""
    # Older results have only the digest of all shots, which includes any of the base classes.
    has_novel_digests = "novel_shots_sha256" in run.protocol.keys() & partner.protocol.keys()
    digest_key = "novel_shots_sha256" if has_novel_digests else "shots_sha256"
    return (
        run.protocol[digest_key] == partner.protocol[digest_key]
        and run.class_roles == partner.class_roles
        and all(run.settings[key] == partner.settings[key] for key in SCORING_SETTINGS)
    )
