"""Checks a call's arguments. An option that would be ignored is refused instead."""

import reprlib
import sys
from collections.abc import Collection
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.storage.keys import ids


def positional(arguments: list[Any], count: int, usage: str) -> list[Any]:
    """Exactly so many arguments, with None for each that was left out."""
    if any(extra is not None for extra in arguments[count:]):
        raise InvalidInputError(f"too many arguments; call {usage}")
    return [*arguments, *[None] * count][:count]


def feed_id(name: str, value: object) -> str:
    if not ids.is_feed_id(value):
        raise InvalidInputError(f"{name} must be a feed id, not {reprlib.repr(value)}")
    return value


class Options:
    """A call's one argument, an object. JavaScript's `undefined` and `Infinity` arrive as null."""

    def __init__(
        self,
        method: str,
        arguments: list[Any],
        known: Collection[str],
        *,
        bare: str | None = None,
        only_off: Collection[str] = (),
    ) -> None:
        """An argument that is no object is the option `bare`. Those in `only_off` must be false."""
        self._method = method
        (given,) = positional(arguments, 1, f"{method} with one")
        if not isinstance(given, dict | None):
            if bare is None:
                raise InvalidInputError(f"{method} takes an object, not {reprlib.repr(given)}")
            given = {bare: given}
        self._given = {name: value for name, value in (given or {}).items() if value is not None}
        for name, value in self._given.items():
            if name not in known and not (name in only_off and value is False):
                raise InvalidInputError(
                    f"ebt-node's {method} does not support the option {reprlib.repr(name)};"
                    f" it has {', '.join(known) or 'none'}"
                )

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def flag(self, name: str, *, default: bool = False) -> bool:
        value = self._given.get(name, default)
        if not isinstance(value, bool):
            raise self._must_be(name, "true or false")
        return value

    def number(self, name: str, default: float) -> float:
        if (value := self._given.get(name)) is None:
            return default
        if type(value) not in (int, float) or abs(value) > sys.float_info.max:
            raise self._must_be(name, "a number")
        return float(value)

    def whole_number(self, name: str, default: int, *, lowest: int = 0) -> int:
        value = self.number(name, default)
        if value % 1 or value < lowest:
            raise self._must_be(name, f"a whole number from {lowest}")
        return int(value)

    def text(self, name: str) -> str:
        value = self._given.get(name)
        if not isinstance(value, str):
            raise self._must_be(name, "text")
        return value

    def feed(self, name: str) -> str:
        return feed_id(f"the {name} of {self._method}", self._given.get(name))

    def _must_be(self, name: str, what: str) -> InvalidInputError:
        given = f", not {reprlib.repr(self._given[name])}" if name in self._given else ""
        return InvalidInputError(f"the {name} of {self._method} must be {what}{given}")
