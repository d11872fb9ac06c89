"""The means that results store, by key. The prefix n means novel classes, and b base classes."""

ROLE_TITLES = {"n": "Novel", "b": "Base", "": "Overall"}
COCO_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR")


def format_measure_title(measure: str) -> str:
    """Return the title of the key `measure`, such as "Novel AP50" for nAP50."""
    metric = measure.lstrip("nb")
    return f"{ROLE_TITLES[measure.removesuffix(metric)]} {metric}"


def list_table_measures(primary_metric: str, has_base_classes: bool) -> list[str]:
    """Return the measures that tables show, with the headline first.

    `primary_metric` is AP for the COCO metric, and AP50 for the VOC metrics. Without base
    classes, the overall `primary_metric` equals the novel one, so it is omitted.
    """
    base_measures = [f"b{primary_metric}", primary_metric] if has_base_classes else []
    if primary_metric == "AP50":
        return ["nAP50", *base_measures]
    return ["nAP", "nAP50", "nAP75", *base_measures, "APs", "APm", "APl", "AR"]


def list_stored_measures(primary_metric: str, has_base_classes: bool) -> list[str]:
    """Return all measures of a result, but the base ones only if it `has_base_classes`."""
    metrics = COCO_METRICS if primary_metric == "AP" else ("AP50",)
    prefixes = [prefix for prefix in ROLE_TITLES if has_base_classes or prefix != "b"]
    return [f"{prefix}{metric}" for metric in metrics for prefix in prefixes]
