"""Checking a config's values. A dataclass lists its fields' `rules`, which subclasses inherit."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from fsdet.utils.errors import UserError


class Rule(NamedTuple):
    accepts: Callable[[Any], Any]
    requirement: str  # completes "It must be ..."
    allows_empty: bool = False  # for a list


def one_of(choices: Collection[Any]) -> Rule:
    """Return the rule that accepts exactly `choices`."""
    return Rule(lambda value: value in choices, f"one of {', '.join(map(str, choices))}")


POSITIVE = Rule(lambda value: 0 < value < math.inf, "above 0")
NON_NEGATIVE = Rule(lambda value: 0 <= value < math.inf, "0 or more", allows_empty=True)
FRACTION = Rule(lambda value: 0 <= value <= 1, "from 0 to 1")
FRACTION_BELOW_ONE = Rule(lambda value: 0 <= value < 1, "from 0 to below 1")
FILE_NAME = Rule(re.compile(r"[\w.-]+").fullmatch, "letters, digits, _, . and - only")


def check_value(key: str, value: Any, rule: Rule) -> None:
    """Raise UserError unless `rule` accepts the `value` of `key`, or each item of a list."""
    if value == [] and not rule.allows_empty:
        raise UserError(f"{key} is an empty list. Give it at least one value.")
    for item in value if isinstance(value, list) else [value]:
        if item is not None and not rule.accepts(item):
            raise UserError(f"{key}={item} is not possible. It must be {rule.requirement}.")


def validate_config(config: Any, prefix: str = "") -> None:
    """Apply the `rules` of the dataclass `config` and of those in it, then its `validate` method.

    `prefix` precedes the field names in errors, as in "finetune.".
    """
    rules: dict[str, Rule] = {}
    for config_type in reversed(type(config).__mro__):
        rules |= vars(config_type).get("rules", {})
    for field in fields(config):
        key, value = f"{prefix}{field.name}", getattr(config, field.name)
        if field.name in rules:
            check_value(key, value, rules[field.name])
        elif is_dataclass(value):
            validate_config(value, f"{key}.")
        elif isinstance(value, Mapping):
            for name, item in value.items():
                if is_dataclass(item):
                    validate_config(item, f"{key}.{name}.")
    if hasattr(config, "validate"):
        config.validate()
