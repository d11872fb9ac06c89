"""Options that several commands share."""

from argparse import ArgumentParser, Namespace

from fsdet.data.formats.orientation import LABEL_ORIENTATIONS


def add_label_orientation(parser: ArgumentParser) -> None:
    """Add --label-orientation to `parser`."""
    parser.add_argument(
        "--label-orientation",
        choices=LABEL_ORIENTATIONS,
        default="auto",
        help="which pixels of images with an EXIF rotation were labelled; default: from the files",
    )


def add_overwrite(parser: ArgumentParser) -> None:
    """Add --overwrite to `parser`."""
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files that this command did not write"
    )


def add_plugins(parser: ArgumentParser) -> None:
    """Add --plugin to `parser`."""
    parser.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="FILE.py",
        help="import this file, which defines the model's detector or backbone; may be repeated",
    )


def add_overrides(parser: ArgumentParser, metavar: str, help_text: str) -> None:
    """Add a config's overrides to `parser`, as positional arguments and as detectron2's --opts."""
    parser.add_argument("overrides", nargs="*", metavar=metavar, help=help_text)
    parser.add_argument("--opts", nargs="*", default=[], metavar="KEY VALUE", help="more overrides")


def collect_overrides(arguments: Namespace) -> list[str]:
    """Return the overrides of `add_overrides` as `key=value`, with each KEY VALUE pair joined."""
    overrides = []
    remaining = iter([*arguments.overrides, *arguments.opts])
    for argument in remaining:
        value = None if "=" in argument else next(remaining, None)
        overrides.append(argument if value is None else f"{argument}={value}")
    return overrides
