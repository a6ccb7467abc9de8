"""Reads type annotations: to check an argument, to parse a query, and to write a JSON Schema."""

import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ebt_node.errors import InvalidInputError
from ebt_node.storage.formats.messages import Entry, Message

_SCALARS = {
    str: ("string", "text"),
    int: ("integer", "a whole number"),
    float: ("number", "a number"),
    bool: ("boolean", "true or false"),
    NoneType: ("null", "null"),
}
_FLAGS = {"true": True, "1": True, "": True, "false": False, "0": False}
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,3})?")
# A query turns each + that was not escaped into a space. No id holds a space.
_ID_WITH_SPACES = re.compile(r"[@%&][A-Za-z0-9+/ ]{43}=\.(ed25519|sha256)(\?file=[0-9a-f]{32})?")

Test = Callable[[Any], bool]


@dataclass(frozen=True, slots=True)
class Between:
    """In `Annotated`, the range of a number, with both ends included."""

    lowest: float
    highest: float

    def __contains__(self, number: float) -> bool:
        return self.lowest <= number <= self.highest


def bare(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def misfit(kind: Any, value: object, name: str) -> InvalidInputError:
    """The error for a value that fails `test_of(kind)`."""
    return InvalidInputError(f"{name} must be {_in_words(kind)}, not {reprlib.repr(value)}")


def from_query(kind: Any, texts: list[str]) -> object:
    """The value that a query's texts stand for. What fits no type is left to fail its test."""
    kind = bare(_choices(bare(kind))[0])
    if get_origin(kind) is list:
        return [from_query(get_args(kind)[0], [text]) for text in texts]
    if len(texts) > 1:
        return texts
    text = texts[0]
    if kind is bool:
        return _FLAGS.get(text.lower(), text)
    if kind in (int, float) and _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    return text.replace(" ", "+") if _ID_WITH_SPACES.fullmatch(text) else text


def describe(kind: Any, named: dict[str, Any]) -> dict[str, Any]:
    """The JSON Schema of a type. Each record in it is added to `named`, and referred to."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        found = describe(arguments[0], named)
        for note in arguments[1:]:
            if isinstance(note, str):
                found["description"] = note
            elif isinstance(note, Between):
                found |= {"minimum": note.lowest, "maximum": note.highest}
        return found
    if origin in (Union, UnionType):
        return {"anyOf": [describe(choice, named) for choice in arguments]}
    if origin is Literal:
        return {"enum": list(arguments)}
    if origin is dict:
        return {"type": "object", "additionalProperties": describe(arguments[1], named) or True}
    if origin is not None:
        return {"type": "array", "items": describe(arguments[0], named)}
    if kind in _SCALARS:
        return {"type": _SCALARS[kind][0]}
    if kind is bytes:
        return {"type": "string", "contentEncoding": "base64"}
    if kind is Any or kind is object:
        return {}
    if kind.__name__ not in named:
        named[kind.__name__] = {}  # A record may hold others of its own kind.
        named[kind.__name__] = _record(kind, named)
    return {"$ref": f"#/components/schemas/{kind.__name__}"}


def _record(kind: Any, named: dict[str, Any]) -> dict[str, Any]:
    """A dataclass, a named tuple or a typed dict."""
    if kind is Message:
        fields: dict[str, Any] = {"key": str, "value": dict[str, Any], "timestamp": float}
    elif is_dataclass(kind) or issubclass(kind, tuple | dict):
        fields = get_type_hints(kind)
    else:
        raise TypeError(f"{kind} has no JSON form")
    required = getattr(kind, "__required_keys__", fields)
    if kind is Entry:
        required = fields.keys() - {"attachments"}
    return {
        "type": "object",
        "properties": {name: describe(field, named) for name, field in fields.items()},
        "required": [name for name in fields if name in required],
    }


def _choices(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _range(kind: Any) -> Between | None:
    return next((n for n in getattr(kind, "__metadata__", ()) if isinstance(n, Between)), None)


def test_of(kind: Any) -> Test:
    """A function that says whether a value is of this type. It runs on every call's arguments."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        fits, within = test_of(bare(kind)), _range(kind)
        if within is None:
            return fits
        return lambda value: fits(value) and (value is None or value in within)
    if origin in (Union, UnionType):
        return reduce(_either, map(test_of, arguments))
    if origin is Literal:
        return lambda value: value in arguments
    if origin is list and arguments[0] is Any:
        return lambda value: isinstance(value, list)
    if origin is list:
        item = test_of(arguments[0])
        return lambda value: isinstance(value, list) and all(map(item, value))
    if origin is dict:
        item = test_of(arguments[1])
        return lambda value: isinstance(value, dict) and all(map(item, value.values()))
    if kind is float:  # NaN fails the comparison too.
        return lambda value: type(value) in (int, float) and abs(value) < 2**63
    if kind is str:
        return lambda value: isinstance(value, str)
    return lambda value: kind is Any or type(value) is kind


def _either(first: Test, second: Test) -> Test:
    return lambda value: first(value) or second(value)


def _in_words(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        within = _range(kind)
        return _in_words(bare(kind)) + (
            f" from {within.lowest} to {within.highest}" if within else ""
        )
    if origin in (Union, UnionType):
        return " or ".join(_in_words(choice) for choice in arguments if choice is not NoneType)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin is list:
        return "a list" if arguments[0] is Any else f"a list, each {_in_words(arguments[0])}"
    return "a JSON object" if origin is dict else _SCALARS[kind][1]
