"""The JSON form of each result, and the way back from it to the typed value."""

import dataclasses
import json
from binascii import a2b_base64
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

import orjson

from ebt_node.errors import EbtError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys.ids import to_base64
from ebt_node.web import error_codes

_SAME_IN_JSON = (Any, NoneType, str, int, float, bool)


def dumps(value: object) -> bytes:
    """Compact JSON. A message comes out as JavaScript writes it, so its signature still holds."""
    return _dumps(value, _javascript_form)


def dumps_for_python(value: object) -> bytes:
    """As `dumps`, but a message's floats stay floats. JavaScript writes 1e18 as an integer."""
    return _dumps(value, _known_form)


def loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)


@cache
def decoder(kind: Any) -> Callable[[Any], Any]:
    """A function from the JSON form of a type to its value. It trusts the form."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in _SAME_IN_JSON or origin is Literal or is_typeddict(kind):
        return lambda form: form
    if kind in (Message, Entry, Message | Entry):
        return lambda form: (Message if "key" in form else Entry).from_json(form)
    if kind is bytes:
        return a2b_base64
    if origin is list:
        item = decoder(arguments[0])
        return lambda form: list(map(item, form))
    if origin is dict:
        item = decoder(arguments[1])
        return lambda form: {key: item(value) for key, value in form.items()}
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        present = decoder(arguments[0])
        return lambda form: None if form is None else present(form)
    if origin is None and issubclass(kind, EbtError):
        return error_codes.from_json
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        fields = [(name, decoder(field)) for name, field in get_type_hints(kind).items()]
        return lambda form: kind(*[decode(form[name]) for name, decode in fields])
    raise TypeError(f"{kind} cannot be read from JSON")


def _dumps(value: object, form_of: Callable[[Any], object]) -> bytes:
    try:
        return orjson.dumps(value, form_of, orjson.OPT_PASSTHROUGH_DATACLASS)
    except TypeError:  # orjson refuses lone surrogates, and integers past 64 bits.
        return json.dumps(_plain(value), separators=(",", ":")).encode()


def _javascript_form(value: Any) -> object:
    if isinstance(value, Message):
        return orjson.Fragment(canonical.compact(value.to_json()))
    return _known_form(value)


def _known_form(value: Any) -> object:
    if isinstance(value, Entry):  # Asked early, since a stream may hold millions.
        return value.to_json()
    if (form := _form(value)) is value:
        raise TypeError(f"{type(value)} has no JSON form")
    return form


def _form(value: Any) -> Any:
    """The value itself, if it has no form of its own."""
    if isinstance(value, Message | Entry):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, bytes):
        return to_base64(value)
    if isinstance(value, EbtError):
        return error_codes.to_json(value, with_class=True)
    return value._asdict() if hasattr(value, "_asdict") else value


def _plain(value: Any) -> Any:
    value = _form(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
