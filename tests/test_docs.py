import re
import shlex
from argparse import ArgumentParser

import pytest

from fsdet.cli.main import main
from helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("[d]*/*.md"))]


def read_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    broken_links = []
    for path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append((path, anchor))
    assert not broken_links


def test_documented_options_exist(monkeypatch):
    class ParsingStopped(Exception):
        """Stops a command before it runs. Its argument is the set of unknown options."""

    def check_options(parser, arguments):
        options = {argument for argument in arguments if argument.startswith("--")}
        raise ParsingStopped(options - set(re.findall(r"--[\w-]+", parser.format_help())))

    monkeypatch.setattr(ArgumentParser, "parse_intermixed_args", check_options)
    text = "".join(page.read_text("utf-8").replace("\\\n", "") for page in PAGES)
    commands = re.findall(
        r"^(?:fsdet (?=[a-z]+ +[^a-z]|video )|python tools/(?=train))(.*)", text, re.M
    )
    assert len(commands) > 25
    for command in commands:
        with pytest.raises(ParsingStopped) as stopped:
            main(shlex.split(re.sub(r"_net\.py|[\[\]]", "", command), comments=True))
        assert not stopped.value.args[0], command
