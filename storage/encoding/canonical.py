"""JavaScript's `JSON.parse` and `JSON.stringify`, to the byte: classic messages sign their output.

orjson does the work wherever it is known to agree with JavaScript. The rest goes through the
exact encoder below, and a property test holds the two equal.
"""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

import orjson

from ebt_node.errors import InvalidInputError

# Indentation alone makes a message of 64 levels oversized, so this refuses no valid one.
MAX_NESTING = 128
MAX_SAFE_INTEGER = 2**53 - 1

_MAX_ARRAY_INDEX = 2**32 - 2
_DIGITS = re.compile(r"0|[1-9][0-9]{0,9}")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def loads(text: bytes | str) -> Any:
    """Parse as JavaScript does: numbers are doubles, and keys that are array indices come first.

    A whole number within 2**53 is an int. One too large for a double is None, as it is written.
    """
    return _parse(text)[0]


def loads_unrounded(text: bytes | str) -> Any:
    """Parse strict JSON, but keep each number as the int or float that was written."""
    return _parse_slowly(text, int)


def pretty(value: object) -> bytes:
    """`JSON.stringify(value, null, 2)` in UTF-8."""
    return _dumps(value, indented=True)


def compact(value: object) -> bytes:
    """`JSON.stringify(value)` in UTF-8."""
    return _dumps(value, indented=False)


def indent(dense: bytes) -> bytes:
    """The `pretty` form of what `compact` wrote."""
    with suppress(orjson.JSONDecodeError, TypeError):
        value = orjson.loads(dense)
        # If orjson writes each token as it stands, it differs from JavaScript in nothing.
        if orjson.dumps(value) == dense:
            return orjson.dumps(value, option=orjson.OPT_INDENT_2)
    return reencode(dense)[2]


def reencode(text: bytes) -> tuple[Any, bytes, bytes]:
    """The results of `loads`, `compact` and `pretty`, for one look at the value and not three."""
    value, plain = _parse(text)
    if plain:
        dense = orjson.dumps(value)
        # This one is kept, and orjson's result holds on to a buffer of several KiB.
        dense = text if dense == text else bytes(memoryview(dense))
        return value, dense, orjson.dumps(value, option=orjson.OPT_INDENT_2)
    return value, compact(value), pretty(value)


def exact(value: object, *, indented: bool) -> bytes:
    """Encode without orjson. Raises InvalidInputError for what JSON cannot hold."""
    return _encode(value, "\n" if indented else "", MAX_NESTING).encode()


def _parse(text: bytes | str) -> tuple[Any, bool]:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        # orjson also refuses lone surrogates and numbers past a double, which JavaScript takes.
        return _as_javascript(_parse_slowly(text, float), MAX_NESTING), False
    if _is_plain((value,), MAX_NESTING):
        return value, True
    return _as_javascript(value, MAX_NESTING), False


def _parse_slowly(text: bytes | str, integer: type[int | float]) -> Any:
    try:
        decoded = text if isinstance(text, str) else str(text, "utf-8")
        return _DECODERS[integer].decode(decoded)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"not JSON: invalid UTF-8 at byte {error.start + 1}") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise InvalidInputError(f"not JSON: {cause} at character {error.pos + 1}") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:  # From _refuse_constant, or an integer of thousands of digits.
        raise InvalidInputError(f"not JSON: {str(error).partition(':')[0]}") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


# `json.loads` would make one for each call, which costs more than parsing a short text.
_DECODERS = {
    integer: json.JSONDecoder(parse_int=integer, parse_constant=_refuse_constant)
    for integer in (int, float)
}


def too_deep() -> InvalidInputError:
    return InvalidInputError(f"the JSON is nested more than {MAX_NESTING} levels deep; flatten it")


def _dumps(value: object, *, indented: bool) -> bytes:
    try:
        if _is_plain((value,), MAX_NESTING):
            return orjson.dumps(value, option=orjson.OPT_INDENT_2 if indented else 0)
    except TypeError:  # A lone surrogate, or a key that is not text.
        pass
    return exact(value, indented=indented)


def _is_plain(items: Any, levels: int) -> bool:
    """Whether orjson treats all of `items` as JavaScript does. In doubt, the answer is no."""
    for item in items:
        kind = type(item)
        if kind is str or item is None or kind is bool:
            continue
        if kind is int:
            if not -MAX_SAFE_INTEGER <= item <= MAX_SAFE_INTEGER:
                return False
        elif kind is dict:
            for key in item:
                if key < ":" and _is_index(key):  # Digits sort just below the colon.
                    return False
            if not levels or not _is_plain(item.values(), levels - 1):
                return False
        elif kind is list:
            if not levels or not _is_plain(item, levels - 1):
                return False
        elif kind is not float or item.is_integer() or not 1e-4 <= abs(item) < 1e15:
            return False
    return True


def _is_index(key: str) -> bool:
    return _DIGITS.fullmatch(key) is not None and int(key) <= _MAX_ARRAY_INDEX


def _key_order(mapping: dict[Any, Any]) -> list[str]:
    for key in mapping:
        if not isinstance(key, str):
            raise InvalidInputError(f"a JSON key must be text, not {type(key).__name__}")
    return sorted(mapping, key=lambda key: int(key) if _is_index(key) else math.inf)


def _as_javascript(value: Any, levels: int) -> Any:
    kind = type(value)
    if kind is int or kind is float:
        number = float(value)
        if number.is_integer() and abs(number) <= MAX_SAFE_INTEGER:
            return int(number)
        return number if math.isfinite(number) else None
    if kind is not dict and kind is not list:
        return value
    if not levels:
        raise too_deep()
    if kind is list:
        return [_as_javascript(item, levels - 1) for item in value]
    return {key: _as_javascript(value[key], levels - 1) for key in _key_order(value)}


def _encode(value: object, newline: str, levels: int) -> str:
    """`newline` is a line break and this level's indentation, or empty for the compact form."""
    if isinstance(value, str):
        return _string(value)
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return _number(value)
    if not isinstance(value, dict | list | tuple):
        raise InvalidInputError(
            f"JSON cannot hold a value of type {type(value).__name__}; convert it first"
        )
    if not levels:
        raise too_deep()
    inner = newline and newline + "  "
    if isinstance(value, dict):
        brackets, colon = "{}", ": " if newline else ":"
        items = [
            _string(key) + colon + _encode(value[key], inner, levels - 1)
            for key in _key_order(value)
        ]
    else:
        brackets, items = "[]", [_encode(item, inner, levels - 1) for item in value]
    if not items:
        return brackets
    return brackets[0] + inner + f",{inner}".join(items) + newline + brackets[1]


def _string(text: str) -> str:
    quoted = json.encoder.encode_basestring(text)
    if not _SURROGATE.search(quoted):
        return quoted
    # To JavaScript, two adjacent halves are one character.
    joined = quoted.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):04x}", joined)


def _number(value: float) -> str:
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise InvalidInputError("JSON cannot hold NaN or an infinite number; use null or text")
    if number == 0:
        return "0"
    shortest = repr(number).removesuffix(".0")
    if "e" not in shortest:
        return shortest
    if 1e-6 <= abs(number) < 1e21:
        return format(Decimal(shortest), "f")
    digits, exponent = shortest.split("e")
    return f"{digits}e{int(exponent):+}"
