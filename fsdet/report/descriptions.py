"""Sentences that state how a system was trained and scored, for the notes of tables and pages."""

from collections.abc import Iterable, Sequence

from fsdet.evaluation.coco import DEFAULT_MAX_DETS
from fsdet.report.study import MAX_DETAILED_SETS, System
from fsdet.report.tasks import Task, format_task_title

MAX_BENCHMARK_SHOTS = 30
SEEN_MARKER = "‡"
VALIDATION_CAVEAT = (
    "The scores are on validation images, not on the test set, and the selected checkpoint was "
    "chosen on those same images."
)


def format_system_label(system: System, tasks: Iterable[Task]) -> str:
    """Return the name of `system`, marked if its starting weights have seen a class of `tasks`."""
    return f"{system.name} {SEEN_MARKER}" if system.list_seen_classes(tasks) else system.name


def qualify_title(title: str, system: System) -> str:
    """Return `title`, with a suffix if `system` was scored on validation images."""
    is_validation = system.settings["eval_split"] == "validation"
    return f"{title} (validation images)" if is_validation else title


def describe_system(system: System) -> str:
    """Return one sentence that states the protocol and the hardware of `system`."""
    seed_label = "seeds" if len(system.seeds) > 1 else "seed"
    hardware = dict.fromkeys(
        f"{run.protocol['hardware']}, {run.protocol['precision']}" for run in system.finished_runs
    )
    describe_training = _describe_training if system.has_base_classes else _describe_target_training
    clauses = [
        _describe_scoring(system),
        *describe_training(system),
        _describe_shots(system),
        *(f"data: {note}" for note in list_data_notes([system])),
        f"{seed_label} {', '.join(map(str, system.seeds))}",
        " and ".join(hardware),
    ]
    return f"{system.name}: {'; '.join(clauses)}."


def _describe_shots(system: System) -> str:
    min_size = system.settings["min_shot_size"]
    suffix = f" of at least {min_size} pixels a side" if min_size else ""
    return f"{system.settings['shot_source']} shots{suffix}"


def _describe_scoring(system: System) -> str:
    settings = system.settings
    runs = system.representative_runs.values()
    image_counts = [run.protocol["test_pictures"] for run in runs]
    image_count = sum(image_counts) if system.tasks[0].dataset else image_counts[0]
    text = (
        f"measured with the {settings['metric']} metric on {image_count:,} "
        f"{settings['eval_split']} images"
    )
    unscored_count = max(
        len(run.protocol.get("unscored_support_copies", ())) for run in system.finished_runs
    )
    if unscored_count:
        text += f", less those that repeat a support image (up to {unscored_count} in a run)"
    return text


def _describe_training(system: System) -> list[str]:
    settings = system.settings
    step_count = settings["base.steps"] or settings["base.schedule.steps"]
    clauses = [
        f"trained on {' and '.join(settings['data'])}",
        "provided base weights" if settings["base.weights"] else f"{step_count:,} base steps",
    ]
    if settings["finetune.replay"]:
        clauses.append("fine-tuning replays base images")
    shot_threshold = settings["finetune.mine_below"]
    if shot_threshold > system.shots[0]:
        is_always = shot_threshold > max(MAX_BENCHMARK_SHOTS, *system.shots)
        condition = "" if is_always else f"below {shot_threshold} shots, "
        images = settings["finetune.mining_images"]
        clauses.append(f"{condition}the model pseudo-labels novel objects in {images} images")
        if settings["finetune.segmenter"]:
            clauses.append("SAM 2, which was trained on class-agnostic masks, corrects those boxes")
    is_coco = settings["folds"] == "coco"
    return [*clauses, format_task_title(system.tasks) if is_coco else f"{settings['folds']} folds"]


def _describe_target_training(system: System) -> list[str]:
    names = [task.dataset for task in system.tasks]
    sets = f"{len(names)} sets" if system.has_many_sets else ", ".join(names)
    is_shipped = system.finished_runs[0].protocol["base_stage"].get("start") == "shipped"
    return [
        f"fine-tuned on {'each of ' if len(names) > 1 else ''}{sets} ({system.settings['folds']})",
        f"starts from {'the head that fsdet ships' if is_shipped else 'provided weights'}",
    ]


def list_data_notes(systems: Iterable[System]) -> list[str]:
    """Return the distinct notes that the data of `systems` came with, without a final period."""
    notes = (run.protocol.get("data_note") for system in systems for run in system.finished_runs)
    return list(dict.fromkeys(note.removesuffix(".") for note in notes if note))


def list_caveats(systems: Iterable[System], tasks: Sequence[Task] | None = None) -> list[str]:
    """Return what a reader must know beside any score of `systems` on `tasks` (default: all)."""
    caveats = []
    for system in systems:
        if system.settings["eval_split"] == "validation":
            caveats.append(VALIDATION_CAVEAT)
        max_dets = system.settings["max_dets"]
        if max_dets != DEFAULT_MAX_DETS:
            caveats.append(f"{system.name}: maxDets is {max_dets}, not {DEFAULT_MAX_DETS}.")
        entries = [
            f"{', '.join(names)} ({format_task_title([task])})"
            for task in tasks or system.tasks
            if (names := system.list_seen_classes([task]))
        ]
        if len(entries) > MAX_DETAILED_SETS:
            entries = [f"those that table.csv lists for {len(entries)} sets"]
        if entries:
            caveats.append(
                f"{SEEN_MARKER} {system.name}: the starting weights were trained on boxes of "
                f"evaluated classes: {'; '.join(entries)}."
            )
    return list(dict.fromkeys(caveats))
