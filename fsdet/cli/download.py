"""The `fsdet download` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fsdet.data import download, download_coco
from fsdet.data.download_shot_lists import SOURCE_URL, download_shot_lists
from fsdet.utils.errors import UserError

YEARS = {"voc": (2007, 2012), "vocsplit": (2007, 2012), "coco": (2014, 2017)}


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fsdet download` to `parser`."""
    parser.add_argument("name", choices=YEARS, help="a data set, or VOC's shot lists of seed 0")
    parser.add_argument("--to", type=Path, default=Path("datasets"), help="default: %(default)s")
    parser.add_argument(
        "--year", type=int, help="voc: 2007 or 2012, by default both; coco: 2014 (default) or 2017"
    )
    parser.add_argument("--mirror", help="the URL of a directory; default: the official source")


def run(arguments: Namespace) -> None:
    """Download `arguments.name` into the directory `arguments.to`."""
    name, year, root = arguments.name, arguments.year, arguments.to.expanduser()
    if year not in (None, *YEARS[name]):
        choices = " or ".join(map(str, YEARS[name]))
        raise UserError(f"--year must be {choices} for {name}, got {year}.")
    if name == "vocsplit":
        download_shot_lists(root, arguments.mirror or SOURCE_URL)
    elif name == "coco":
        site = arguments.mirror or download_coco.OFFICIAL_SITE
        download_coco.download_coco(root, year or download_coco.DEFAULT_YEAR, site)
    else:
        archives = [archive for archive in download.ARCHIVES if year in (None, archive.year)]
        download.download_voc(root, archives, arguments.mirror or download.OFFICIAL_SITE)
