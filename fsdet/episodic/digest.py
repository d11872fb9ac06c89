"""The digest that names an episodic training's directory.

`revisions.json` holds its fixed inputs, so that rewording fsdet's source renames no directory:

- `modules` has a revision identifier for each module with a built-in method or its base class.
  Replace one, by any new string, only if the module then trains other weights. The long ones are
  the source text of 0.1.0, which that release hashed whole, so no shorter value gives its digests.
- `version` is the same for all methods, including the user's.
- `stage_defaults` are the stage's settings that enter the digest even at their default.
"""

import json
import linecache
import secrets
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fsdet.config.solver import StageConfig
from fsdet.episodic.methods import Method
from fsdet.episodic.training import STAGE_CONFIG
from fsdet.utils.io import compute_short_digest

REVISIONS = json.loads(Path(__file__).with_name("revisions.json").read_text("utf-8"))


def compute_training_digest(
    method_class: type[Method], protocol: Mapping[str, Any], precision: str, data_digest: str
) -> str:
    """Return the digest of training `method_class` by `protocol` on the data of `data_digest`."""
    method_key = [REVISIONS["version"], *_identify_source_files(method_class)]
    defaults = asdict(StageConfig())
    changes = {key: value for key, value in asdict(STAGE_CONFIG).items() if value != defaults[key]}
    stage_key = REVISIONS["stage_defaults"] | changes
    return compute_short_digest([protocol, method_key, stage_key, precision, data_digest])


def _identify_source_files(method_class: type[Method]) -> list[str]:
    """Return the revision identifier, or else the source, of each file that defines `method_class`.

    So an edited method never resumes from an old checkpoint. A source that cannot be read is
    replaced by a random token.
    """
    hierarchy = method_class.__mro__
    module_by_filename = {}
    for defining_class in hierarchy[: hierarchy.index(Method)]:
        for member in vars(defining_class).values():
            if hasattr(member, "__code__"):
                module_by_filename[member.__code__.co_filename] = member.__module__
    linecache.checkcache()
    identifiers = []
    for filename, module in sorted(module_by_filename.items()):
        identifier = REVISIONS["modules"].get(module) or "".join(linecache.getlines(filename))
        identifiers.append(identifier or secrets.token_hex())
    return identifiers
