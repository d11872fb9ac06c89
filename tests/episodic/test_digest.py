"""The digest in the name of an episodic training's directory."""

from dataclasses import replace

import pytest

from fsdet.episodic.digest import compute_training_digest
from fsdet.episodic.registry import resolve_method
from fsdet.episodic.training import STAGE_CONFIG

SUBCLASS_SOURCE = """
from fsdet.episodic.prototypical_network import PrototypicalNetwork

class Scaled(PrototypicalNetwork):
    def forward(self, support, query):
        return {scale} * super().forward(support, query)
"""


def compute_digest(task, method):
    _, method_class = resolve_method(task, method)
    return compute_training_digest(method_class, {"seed": 0}, "fp32", "data")


@pytest.mark.parametrize(
    ("task", "method", "expected"),  # computed by the code of 0.1.0
    [
        ("classification", "prototypes", "75dfe573bd"),
        ("segmentation", "dense", "f7fb8ac66e"),
        ("segmentation", "prototypes", "d486b4c0b3"),
    ],
)
def test_builtin_method_keeps_its_first_digest(task, method, expected):
    assert compute_digest(task, method) == expected


def test_digest_follows_source_of_subclass(tmp_path):
    path = tmp_path / "method.py"
    digests = []
    for scale in (2, 30, 2):
        path.write_text(SUBCLASS_SOURCE.format(scale=scale))
        digests.append(compute_digest(None, f"{path}:Scaled"))
    assert digests[0] == digests[2] != digests[1]


def test_digest_follows_stage_config(monkeypatch):
    original = compute_digest("segmentation", "dense")
    monkeypatch.setattr("fsdet.episodic.digest.STAGE_CONFIG", replace(STAGE_CONFIG, momentum=0.5))
    assert compute_digest("segmentation", "dense") != original
