"""Terminal tables of `OperatingPoint.summarize`, for `fsdet evaluate`."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from fsdet.report.tables import build_table, format_percentage

MAX_MATRIX_CLASSES = 10  # a wider matrix does not fit a terminal
MAX_LISTED_CONFUSIONS = 15


def build_rate_table(summary: Mapping[str, Any], thresholds: Mapping[str, float]) -> Table:
    """Return the precision, recall and error counts of each class at its one of `thresholds`."""

    def format_rates(rates: Mapping[str, Any]) -> list[object]:
        percentages = [format_percentage(rates[key]) for key in ("precision", "recall")]
        return [*percentages, rates["misses"], f"{rates['false_alarms_per_image']:.2f}"]

    rows = [
        [name, f"{thresholds[name]:.2f}" if name in thresholds else "n/a", *format_rates(rates)]
        for name, rates in summary["per_class"].items()
    ]
    header = ["Class", "Threshold", "Precision", "Recall", "Misses", "False alarms per image"]
    return build_table(header, rows, [["All", "", *format_rates(summary)]])


def build_confusion_table(summary: Mapping[str, Any]) -> Table:
    """Return the confusion matrix, or for many classes its largest entries off the diagonal."""
    names, matrix = [*summary["per_class"], "(none)"], summary["confusion_matrix"]
    if len(summary["per_class"]) <= MAX_MATRIX_CLASSES:
        # Numbered columns keep the matrix narrow.
        numbers = [str(number) for number in range(1, len(names))]
        titles = [f"{number} {name}" for number, name in zip(numbers, names, strict=False)]
        rows = [
            [title, *(count or "" for count in counts)]
            for title, counts in zip([*titles, names[-1]], matrix, strict=True)
        ]
        return build_table(["True ↓ Predicted →", *numbers, names[-1]], rows)
    confusions = [
        (names[true_index], names[predicted_index], count)
        for true_index, counts in enumerate(matrix)
        for predicted_index, count in enumerate(counts)
        if count and true_index != predicted_index
    ]
    confusions.sort(key=lambda entry: -entry[2])
    header = ["True class", "Predicted class", "Count"]
    return build_table(header, confusions[:MAX_LISTED_CONFUSIONS], text_column_count=2)
