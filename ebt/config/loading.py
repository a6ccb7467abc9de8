"""Gathers the settings: the defaults, under `config.toml`, the environment and arguments."""

import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

from ebt_node import spelling
from ebt_node.config.settings import Config, section, without_none
from ebt_node.errors import InvalidInputError
from ebt_node.storage.files.text_files import read_text

_FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
# Editors add these to a file's name, and file managers hide them.
_HIDDEN_SUFFIXES = (".txt", ".rtf", ".toml")
_PREFIX = "EBT_NODE_"
# Matched against NAME=VALUE: the variables of the command and of the tests, and those that
# Kubernetes sets for each service whose name starts with ebt-node.
_NOT_A_SETTING = re.compile(
    r"(HOME|DEBUG|LAKE|LONG|TEST_\w+)="
    r"|(\w+_)?(SERVICE_(HOST|PORT)\w*=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)"
)
# Any other variable that is empty counts as not set. For these, that would open a closed node.
_COUNT_WHEN_EMPTY = ("allow", "caps", "members_of")


def load_config(
    path: Path | None, arguments: Mapping[str, object], defaults: Mapping[str, object] | None = None
) -> Config:
    """An argument that is None is not given. `defaults` take the place of the built-in ones."""
    stored = {} if path is None else _read(path)
    merged: dict[str, Any] = dict(defaults or {})
    for origin, layer in ((path, stored), ("the environment", _environment()), (None, arguments)):
        for name, value in layer.items():
            below = merged.get(name)
            if isinstance(value, Mapping) and isinstance(below, dict):
                merged[name] = below | dict(value)
            elif value is not None:
                merged[name] = value
        try:
            config = section(Config, merged)
        except InvalidInputError as error:
            raise InvalidInputError(f"{origin}: {error}" if origin else str(error)) from None
    if config.topics or config.router != Config().router:
        # Loaded only if there is something to check, so that reading starts fast.
        from ebt_node.config.pubsub_settings import topic_settings

        topic_settings(config)
    return config


def _read(path: Path) -> dict[str, Any]:
    """A file that is meant to be read and cannot be is an error, since it may close the node."""
    if not os.path.lexists(path):
        for misnamed in (f"{path}{suffix}" for suffix in _HIDDEN_SUFFIXES):
            if os.path.lexists(misnamed):
                raise InvalidInputError(f"{misnamed} is not read; rename it to {path.name}")
        return {}
    if not os.path.exists(path):
        raise InvalidInputError(f"{path} is a link that leads to no file; mend it, or remove it")
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}") from None


def _environment() -> dict[str, object]:
    """EBT_NODE_HOPS=3, or for a key of a table EBT_NODE_LOGGING_LEVEL=debug."""
    found: dict[str, Any] = {}
    for variable, text in os.environ.items():
        name, text = variable.removeprefix(_PREFIX), text.strip()
        if name == variable or _NOT_A_SETTING.match(f"{name}={text}"):
            continue
        table, key, kind = _setting_of(name.lower())
        if text or key in _COUNT_WHEN_EMPTY:
            (found.setdefault(table, {}) if table else found)[key] = _from_text(kind, text)
    return found


def _setting_of(name: str) -> tuple[str | None, str, Any]:
    """The table, the key and the type that a variable's name stands for."""
    known: dict[str, tuple[str | None, str, Any]] = {}
    for outer, kind in get_type_hints(Config).items():
        if is_dataclass(kind):
            known |= {
                f"{outer}_{key}": (outer, key, of) for key, of in get_type_hints(kind).items()
            }
        elif kind != dict[str, Any]:
            known[outer] = None, outer, kind
        elif name.startswith(f"{outer}_"):
            return outer, name.removeprefix(f"{outer}_"), Any
    if name not in known:
        meant = spelling.closest(name, [*known, "home"])
        cure = f"did you mean {_PREFIX}{meant.upper()}?" if meant else "unset it"
        raise InvalidInputError(f"the variable {_PREFIX}{name.upper()} is no setting; {cure}")
    return known[name]


def _from_text(kind: Any, text: str) -> object:
    """What is not of its kind is left for `section` to refuse."""
    if kind is bool:
        return _FLAGS.get(text.lower(), text)
    if without_none(kind) in (int, float, Any):
        with suppress(ValueError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    return text
