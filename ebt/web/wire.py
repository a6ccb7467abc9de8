"""What a running node and its callers agree on: JSON, errors, and the socket in the home."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from ebt_node import errors
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats.messages import Entry, Message

# Over the socket, a command posts JSON here, then any upload: its arguments, and its --caps.
CALL_PATH = "/call/"
ARGUMENTS_HEADER = "Arguments-Length"
# The answer is a run of frames: a mark, then JSON and a line feed. That of BYTES is their number,
# and they follow it.
VALUE, BYTES, PROGRESS, NOTICE, FAILURE, END = b"v", b"b", b"p", b"n", b"f", b"e"

MAX_SOCKET_PATH_BYTES = 100

# The first that fits counts. A peer's failure is no fault of this server, so it is not a 5xx.
_ERRORS: dict[type[errors.EbtError], tuple[str, int]] = {
    errors.InvalidInputError: ("invalid_input", 400),
    errors.NotFoundError: ("not_found", 404),
    errors.PublishRefusedError: ("publish_refused", 409),
    errors.NetworkError: ("network", 424),
    errors.StorageError: ("storage", 507),
    errors.EbtError: ("failed", 409),
}


def dumps(value: object) -> bytes:
    """Compact JSON. A message comes out as JavaScript writes it, so its signature still holds."""
    try:
        return orjson.dumps(value, _json_form, orjson.OPT_PASSTHROUGH_DATACLASS)
    except TypeError:  # orjson refuses lone surrogates, and integers past 64 bits.
        return json.dumps(_plain(value), separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)


def failure(error: errors.EbtError) -> tuple[int, str]:
    """The HTTP status and the code of an error."""
    code, status = next(found for kind, found in _ERRORS.items() if isinstance(error, kind))
    return status, code


def error_form(code: str, message: str) -> dict[str, dict[str, str]]:
    return {"error": {"code": code, "message": message}}


def error_from(form: dict[str, dict[str, str]]) -> errors.EbtError:
    kinds = {code: kind for kind, (code, _) in _ERRORS.items()}
    return kinds.get(form["error"]["code"], errors.EbtError)(form["error"]["message"])


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name by which to bind or connect. A path too long for a socket is reached from nearby."""
    if len(os.fsencode(path)) <= MAX_SOCKET_PATH_BYTES:
        yield os.fspath(path)
    else:
        with contextlib.chdir(path.parent):
            yield path.name


def _json_form(value: Any) -> object:
    if isinstance(value, Message):
        return orjson.Fragment(canonical.compact(value.to_json()))
    if (fields := _fields(value)) is None:
        raise TypeError(f"{type(value)} has no JSON form")
    return fields


def _fields(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Message | Entry):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if hasattr(value, "_asdict") else None


def _plain(value: Any) -> Any:
    value = _fields(value) or value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
