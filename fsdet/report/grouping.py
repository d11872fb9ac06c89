"""Grouping runs into named systems by their settings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fsdet.report.runs import Run, RunKey
from fsdet.report.study import Study, System
from fsdet.report.tasks import Task
from fsdet.utils.errors import UserError
from fsdet.utils.io import DIGEST_LENGTH, compute_json_digest

TEST_PROTOCOL_KEYS = ("data", "test_pictures", "metric", "folds", "shot_source")
# If any two systems differ in one of these settings, the name of every system includes it.
TEST_SETTINGS = (*TEST_PROTOCOL_KEYS, "eval_split", "max_dets")
# The settings in which the sets of one target-only system differ.
SET_SETTINGS = ("dataset", "data", "data_sha256", "test_pictures")

Group = tuple[Mapping[str, Any], list[Run]]  # runs, after the settings that they share


def build_study(runs: Iterable[Run]) -> Study:
    """Group `runs` into systems. Settings without any finished run are omitted."""
    sorted_runs = sorted(runs, key=lambda run: run.key)
    candidates = _group_by_settings((_get_shared_settings(run), run) for run in sorted_runs)
    groups = [
        (settings, group_runs)
        for candidate in candidates
        for settings, group_runs in _separate_set_versions(*candidate)
        if any(run.results for run in group_runs)
    ]
    names = _build_system_names([settings for settings, _ in groups])
    systems = [
        System(name, settings, _index_runs(group_runs))
        for name, (settings, group_runs) in zip(names, groups, strict=True)
    ]
    omitted_run_count = len(sorted_runs) - sum(len(group_runs) for _, group_runs in groups)
    return Study(sorted(systems, key=lambda system: system.name), omitted_run_count)


def _get_shared_settings(run: Run) -> Mapping[str, Any]:
    if not run.task.dataset:
        return run.settings
    return {key: value for key, value in run.settings.items() if key not in SET_SETTINGS}


def _group_by_settings(entries: Iterable[tuple[Mapping[str, Any], Run]]) -> list[Group]:
    groups: dict[str, Group] = {}
    for settings, run in entries:
        groups.setdefault(compute_json_digest(settings), (settings, []))[1].append(run)
    return list(groups.values())


def _separate_set_versions(settings: Mapping[str, Any], runs: list[Run]) -> list[Group]:
    """Make a group for each version of a set, if `runs` have different data under one name."""
    digests_by_task = defaultdict(set)
    for run in runs:
        digests_by_task[run.task].add(run.settings["data_sha256"])
    if all(len(digests) == 1 for digests in digests_by_task.values()):
        return [(settings, runs)]
    return _group_by_settings(
        ({**settings, "data_sha256": run.settings["data_sha256"]}, run)
        if len(digests_by_task[run.task]) > 1
        else (settings, run)
        for run in runs
    )


def _index_runs(runs: Sequence[Run]) -> dict[RunKey, Run]:
    """Index `runs` of equal settings. Raises UserError for duplicates or conflicting protocols."""
    runs_by_key: dict[RunKey, Run] = {}
    first_run_by_task: dict[Task, Run] = {}
    for run in runs:
        existing = runs_by_key.setdefault(run.key, run)
        if not run.results:
            continue
        if existing.results and existing.directory != run.directory:
            raise UserError(
                f"{existing.directory} and {run.directory} have the same settings, fold, shots and "
                "seed. A table can include only one of them: move the other elsewhere."
            )
        runs_by_key[run.key] = run

        first = first_run_by_task.setdefault(run.task, run)
        base_digests = {entry.protocol["base_stage"]["sha256"] for entry in (first, run)}
        base_weights_differ = run.settings["base.weights"] and len(base_digests) > 1
        if run.class_roles != first.class_roles or base_weights_differ:
            raise UserError(
                f"{first.directory} and {run.directory} follow different protocols: their classes "
                "or base.weights differ. They are not averaged: move one elsewhere."
            )
    return runs_by_key


def _build_system_names(system_settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name each system by its model, its recipe and the settings that distinguish it."""
    test_keys = _list_differing_keys(system_settings, TEST_SETTINGS)
    names = []
    for settings in system_settings:
        similar_settings = [
            other
            for other in system_settings
            if all(other.get(key) == settings.get(key) for key in ("model", "recipe", *test_keys))
        ]
        # A plugin changes the method, so the name includes it even if there is only one system.
        plugin_keys = [
            key
            for key, value in settings.items()
            if key.startswith(("base.", "finetune.")) and "@" in str(value)
        ]
        all_keys = sorted({key for other in similar_settings for key in other})
        other_keys = _list_differing_keys(similar_settings, all_keys)
        # A target-only system lacks SET_SETTINGS.
        present_test_keys = [key for key in test_keys if key in settings]
        keys = dict.fromkeys([*present_test_keys, *plugin_keys, *other_keys])
        assignments = [_format_setting(key, settings.get(key)) for key in keys]
        names.append(" ".join([settings["model"], settings["recipe"], *assignments]))
    return names


def _list_differing_keys(mappings: Sequence[Mapping[str, Any]], keys: Iterable[str]) -> list[str]:
    return [
        key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)
    ]


def _format_setting(key: str, value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"{key}={text[:DIGEST_LENGTH] if key.endswith('sha256') else text}"
