"""Checks for a dataclass of settings. Each refusal names the setting."""

from collections.abc import Collection
from dataclasses import fields
from itertools import pairwise
from math import inf, isfinite
from typing import Any

from ebt_node import spelling
from ebt_node.errors import InvalidInputError


def check_range(settings: object, *names: str, low: float = -inf, high: float = inf) -> None:
    for name in names:
        value = getattr(settings, name)
        is_number = isinstance(value, int) or (isinstance(value, float) and isfinite(value))
        if is_number and low <= value <= high:
            continue
        bounds = [f"at least {low:,}"] * (low > -inf) + [f"at most {high:,}"] * (high < inf)
        wanted = " and ".join(bounds) or "a finite number"
        raise InvalidInputError(f"{name} is {value!r}; make it {wanted}")


def check_order(settings: object, *names: str) -> None:
    """Each setting is at most the next."""
    for lower, upper in pairwise(names):
        a, b = getattr(settings, lower), getattr(settings, upper)
        if a > b:
            raise InvalidInputError(
                f"{lower} ({a:,}) is above {upper} ({b:,}); lower {lower} or raise {upper}"
            )


def check_choice(settings: object, name: str, choices: Collection[str]) -> None:
    value = getattr(settings, name)
    if value not in choices:
        raise InvalidInputError(f"{name} is {value!r}; {spelling.cure(value, choices)}")


def check_limits(limits: Any) -> None:
    """Refuse a dataclass of limits unless each is a number above 0."""
    for field in fields(limits):
        value = getattr(limits, field.name)
        if type(value) not in (int, field.type) or not value > 0:
            kind = "whole number" if field.type is int else "number"
            raise InvalidInputError(f"{field.name} must be a {kind} above 0, not {value!r}")
