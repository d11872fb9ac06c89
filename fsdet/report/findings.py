"""Findings: sentences that summarize the metrics of a study or of a run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from fsdet.report.runs import Run, make_score_getter
from fsdet.report.study import Study, System
from fsdet.report.tasks import format_task_title

ERROR_TYPES = {
    "wrong_class": "wrong class",
    "poor_box": "poor box",
    "background": "background",
    "miss": "miss",
}
MIN_LEARNED_AP50 = 5.0
# Thresholds in points of the primary metric.
MIN_REPORTED_CHANGE = 2.0
MIN_REPORTED_CLASS_DROP = 5.0

MIN_REPORTED_MISS_RATE = 0.2  # the fraction of a class's objects that no proposal covers
MAX_LISTED_MISSING_RUNS = 5

ClassCounts = Mapping[str, Mapping[str, Any]]  # class name to its entry in diagnostics.json


class Confusion(NamedTuple):
    """The number of detections of `predicted_class` that match objects of `true_class`."""

    detection_count: int
    true_class: str
    predicted_class: str


def list_study_findings(study: Study) -> list[str]:
    """Describe the protocols, missing runs, half-shot checks and trend with K of `study`."""
    has_multiple_systems = len(study.systems) > 1
    findings = []
    if has_multiple_systems:
        names = "; ".join(system.name for system in study.systems)
        findings.append(f"Different protocols are not averaged. Each has separate rows: {names}.")
    if study.omitted_run_count:
        findings.append(
            f"Settings without any result are omitted ({study.omitted_run_count} runs)."
        )
    for system in study.systems:
        prefix = f"{system.name}: " if has_multiple_systems else ""
        for describe in (_describe_missing_runs, _describe_half_shot_checks, _describe_shot_trend):
            findings += [prefix + text for text in describe(system)]
    return findings


def _describe_missing_runs(system: System) -> Iterator[str]:
    names = []
    for run in system.runs.values():
        if not run.results:
            title = format_task_title([run.task])
            title = title if run.task.benchmark else title.lower()
            names.append(f"{title}, K={run.shots}, seed {run.seed}")
    if names:
        suffix = " and more" if len(names) > MAX_LISTED_MISSING_RUNS else ""
        yield (
            f"Only {len(system.finished_runs)} of {len(system.runs)} runs have finished. Missing: "
            f"{'; '.join(names[:MAX_LISTED_MISSING_RUNS])}{suffix}."
        )


def get_half_shot_score(run: Run) -> float | None:
    """Return the headline of the half-shot check of `run`, or None if it has no check."""
    scores = run.half_shot_check["selected"] if run.half_shot_check else {}
    return scores.get(f"n{run.primary_metric}")


def _describe_half_shot_checks(system: System) -> Iterator[str]:
    for shot_count in system.shots:
        full_scores, half_scores = [], []
        for run in system.finished_runs:
            half_score = get_half_shot_score(run)
            if run.shots != shot_count or half_score is None:
                continue
            full_score = run.get_score("selected", f"n{run.primary_metric}")
            if full_score is not None:
                full_scores.append(full_score)
                half_scores.append(half_score)
        if not full_scores:
            continue

        full_mean = fmean(full_scores)
        half_mean = fmean(half_scores)
        comparison = (
            f"on {shot_count // 2} of {shot_count} shots, novel {system.primary_metric} is "
            f"{half_mean:.1f} against {full_mean:.1f}"
        )
        if len(full_scores) > 1:
            comparison += f" (means of {len(full_scores)} runs)"
        if full_mean - half_mean < MIN_REPORTED_CHANGE:
            yield (
                f"Half-shot check: AP hardly drops; {comparison}. The other shots add little, so "
                "something else limits the model, or it does not learn from them."
            )
        else:
            yield f"Half-shot check: {comparison}, so the model does learn from the other shots."


def _describe_shot_trend(system: System) -> Iterator[str]:
    min_shots, max_shots = system.shots[0], system.shots[-1]
    metric = system.primary_metric
    get_score = make_score_getter("selected", f"n{metric}")
    start = system.estimate_mean(system.tasks, [min_shots], get_score).mean
    end = system.estimate_mean(system.tasks, [max_shots], get_score).mean
    if min_shots < max_shots and start is not None and end is not None:
        is_rising = end - start >= MIN_REPORTED_CHANGE
        trend = "rises" if is_rising else "gains little from more shots: it goes"
        yield (
            f"Novel {metric} {trend} from {start:.1f} at K={min_shots} to {end:.1f} at "
            f"K={max_shots}."
        )


def list_run_findings(run: Run) -> list[str]:
    """Describe the selected checkpoint of `run`, and its errors if the run has diagnostics."""
    findings = [
        *_describe_novel_classes(run),
        *_describe_forgetting(run),
        *_describe_overfitting(run),
    ]
    if run.diagnostics:
        novel_counts = get_class_counts(run, "novel")
        base_counts = get_class_counts(run, "base")
        findings += _describe_proposal_recall(novel_counts, base_counts)
        findings += _describe_errors(novel_counts)
        findings += _describe_top_confusion(run)
    return findings


def get_class_counts(run: Run, role: str) -> ClassCounts:
    """Return the diagnostics of each class of `run` whose `role` is "novel" or "base"."""
    classes = run.diagnostics["classes"]
    return {name: classes[name] for name in run.protocol[f"{role}_classes"] if name in classes}


def sum_counts(class_counts: ClassCounts, key: str) -> int:
    """Return the sum of the count `key`, such as "objects", over `class_counts`."""
    return sum(counts[key] for counts in class_counts.values())


def list_confusions(run: Run) -> list[Confusion]:
    """Return the confused class pairs of `run`, by decreasing detection count."""
    confusions = [
        Confusion(detection_count, true_class, predicted_class)
        for predicted_class, counts in run.diagnostics["classes"].items()
        for true_class, detection_count in counts["fires_on"].items()
    ]
    return sorted(confusions, key=lambda confusion: -confusion.detection_count)


def _describe_novel_classes(run: Run) -> Iterator[str]:
    metric = run.primary_metric
    scores, untested_classes = {}, []
    for name in run.protocol["novel_classes"]:
        score = run.get_score("selected", metric, name)
        if score is None:
            untested_classes.append(name)
        else:
            scores[name] = score
    if untested_classes:
        yield (
            f"The {run.settings['eval_split']} images contain no {', '.join(untested_classes)}, "
            "which no mean includes."
        )
    unlearned_classes = [
        name for name in scores if (run.get_score("selected", "AP50", name) or 0) < MIN_LEARNED_AP50
    ]
    if unlearned_classes:
        yield (
            f"The model has hardly learned {', '.join(unlearned_classes)}: "
            f"AP50 is under {MIN_LEARNED_AP50:.0f}."
        )
    if len(scores) > 1 and len(unlearned_classes) < len(scores):
        worst, *_, best = sorted(scores, key=scores.__getitem__)
        yield (
            f"The best novel class is {best}, at {scores[best]:.1f} {metric}, and the worst is "
            f"{worst}, at {scores[worst]:.1f}."
        )


def _describe_forgetting(run: Run) -> Iterator[str]:
    metric = run.primary_metric
    before = run.get_score("base_model", f"b{metric}")
    after = run.get_score("selected", f"b{metric}")
    if before is None or after is None:
        return
    effect = "degrades" if before - after > MIN_REPORTED_CHANGE else "preserves"
    yield f"Fine-tuning {effect} the base classes: {metric} goes from {before:.1f} to {after:.1f}."

    drops = {}
    for name in run.protocol["base_classes"]:
        class_before = run.get_score("base_model", metric, name) or 0
        class_after = run.get_score("selected", metric, name) or 0
        drops[name] = class_before - class_after
    worst = max(drops, key=drops.__getitem__)
    if drops[worst] > MIN_REPORTED_CLASS_DROP:
        yield f"The base class {worst} loses {drops[worst]:.1f} points."


def _describe_overfitting(run: Run) -> Iterator[str]:
    scores_by_step = run.results["validation_AP50"]
    selected_step = run.results["selected"]["step"]
    selected = scores_by_step.get(str(selected_step))
    last = scores_by_step.get(str(run.results["last"]["step"]))
    if selected is not None and last is not None and selected - last > MIN_REPORTED_CHANGE:
        yield (
            f"Fine-tuning overfits: validation AP50 is {selected - last:.1f} higher at step "
            f"{selected_step} than at the last step."
        )


def _describe_proposal_recall(novel_counts: ClassCounts, base_counts: ClassCounts) -> Iterator[str]:
    if not novel_counts:
        return
    recall_texts = []
    for role, class_counts in (("novel", novel_counts), ("base", base_counts)):
        if class_counts:
            recall = sum_counts(class_counts, "proposed") / sum_counts(class_counts, "objects")
            recall_texts.append(f"{recall:.0%} of {role} objects")
    yield f"The proposals cover {' and '.join(recall_texts)}."

    miss_rates = {
        name: 1 - counts["proposed"] / counts["objects"] for name, counts in novel_counts.items()
    }
    worst = max(miss_rates, key=miss_rates.__getitem__)
    if miss_rates[worst] >= MIN_REPORTED_MISS_RATE:
        yield f"The proposals miss {miss_rates[worst]:.0%} of the {worst} objects."


def _describe_errors(novel_counts: ClassCounts) -> Iterator[str]:
    # Each false positive displaces a true positive, so misses would top a joint ranking.
    false_positives = Counter(
        {key: sum_counts(novel_counts, key) for key in ERROR_TYPES if key != "miss"}
    )
    if false_positives.total():
        error_type, count = false_positives.most_common(1)[0]
        fraction = count / false_positives.total()
        yield f"Of the novel false positives, {fraction:.0%} are “{ERROR_TYPES[error_type]}”."
    miss_count = sum_counts(novel_counts, "miss")
    if miss_count:
        miss_rate = miss_count / sum_counts(novel_counts, "objects")
        yield f"The top-scoring detections miss {miss_rate:.0%} of novel objects."


def _describe_top_confusion(run: Run) -> Iterator[str]:
    novel_classes = set(run.protocol["novel_classes"])
    for count, true_class, predicted_class in list_confusions(run):
        if true_class in novel_classes or predicted_class in novel_classes:
            yield (
                "The most frequent confusion with a novel class: "
                f"{true_class} is detected as {predicted_class} ({count}×)."
            )
            return
