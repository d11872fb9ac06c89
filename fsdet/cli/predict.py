"""The `fsdet predict` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import fsdet
from fsdet.cli.options import add_overwrite, add_plugins
from fsdet.modeling.backbones.specs import DEFAULT_SEGMENTER
from fsdet.utils.layout import PREDICTED_LABELS


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet predict` to `parser`."""
    parser.add_argument("model", help="a model file, or the directory of a run")
    parser.add_argument("images", type=Path, nargs="+", help="images, videos or directories")
    parser.add_argument(
        "--out", type=Path, required=True, help="the directory for detections.json and the drawings"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="default: the per-class thresholds of `fit`, if any. Use 0 for `fsdet evaluate`",
    )
    parser.add_argument(
        "--labels",
        choices=PREDICTED_LABELS,
        action="append",
        nargs="?",
        const=None,
        default=[],
        help="also write the drawn detections as a data set in this format; may be repeated. "
        "With no value: coco, cvat and label-studio",
    )
    parser.add_argument(
        "--no-draw", dest="draw", action="store_false", help="draw no images or videos"
    )
    parser.add_argument(
        "--tile",
        type=int,
        metavar="PIXELS",
        help="also run on tiles of this size; 0 disables tiling. Default: as `fit` chose",
    )
    parser.add_argument(
        "--masks",
        action="store_true",
        help="segment the drawn detections with SAM 2, which also corrects their boxes",
    )
    parser.add_argument(
        "--segmenter",
        default=DEFAULT_SEGMENTER,
        help="SAM 2's name or directory, for --masks. Default: %(default)s",
    )
    add_overwrite(parser)
    add_plugins(parser)


def run(arguments: Namespace) -> int:
    """Run the model on `arguments.images`. Return the exit code: 1 if a file is unreadable."""
    option_names = ("out", "threshold", "tile", "overwrite", "draw")
    options = {name: getattr(arguments, name) for name in option_names}
    options["labels"] = set(filter(None, arguments.labels))
    if None in arguments.labels:
        options["labels"] |= {"cvat", "label-studio"}
    detector = fsdet.Detector.load(
        arguments.model,
        plugins=arguments.plugins,
        masks=arguments.masks,
        segmenter=arguments.segmenter,
    )
    predictions = detector.predict_all(*arguments.images, **options)
    return 1 if predictions.unreadable else 0
