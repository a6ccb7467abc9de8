"""Reads who could reach a JavaScript SSB installation, from the files of npm's `rc` package.

No error quotes a file, since a network's key may be a secret.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.interfaces import is_loopback
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.storage.files.text_files import read_text

MAX_CHARACTERS = 1 << 20

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|//.*|/\*[\s\S]*?(?:\*/|\Z)')
_INI_SECTION = re.compile(r"\[\s*([\w.-]+)\s*\]")
_INI_ENTRY = re.compile(r"([\w.-]+)(?:\[\])?\s*(?:=(.*))?")
_INI_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True, slots=True)
class AccessSettings:
    """The ways in which an installation kept others out."""

    # The key of its network, if it names one.
    caps: bytes | None = None
    refuses_strangers: bool = False
    # It listened on no public address.
    is_local: bool = False


def read_access_settings(folder: Path) -> AccessSettings:
    """Raises InvalidInputError where the files leave a doubt."""
    settings: dict[str, Any] = {}
    access = AccessSettings()
    for path in _files_of(folder):
        text = read_text(path, MAX_CHARACTERS)
        try:
            _merge(settings, _parse(text))
            access = _access_in(settings)
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"nothing was moved, because of {path}: {error}") from None
    return access


def _files_of(folder: Path) -> list[Path]:
    """Each overrides those before it. Beside `~/.NAME`, `rc` looks in three more places."""
    paths = [folder / "config"]
    if folder.name.startswith("."):
        shared = folder.parent / ".config" / folder.name[1:]
        paths = [shared / "config", shared, *paths, folder.with_name(f"{folder.name}rc")]
    return [path for path in paths if os.path.lexists(path) and not path.is_dir()]


def _parse(text: str) -> dict[str, Any]:
    bare = _STRING_OR_COMMENT.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
    if not bare.lstrip().startswith("{"):
        return _parse_ini(text)
    try:
        return dict(json.loads(bare))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg}); mend it") from None


def _parse_ini(text: str) -> dict[str, Any]:
    """Stricter than `rc`, which takes any text for INI and so would overlook a mistyped key."""
    settings: dict[str, Any] = {}
    table = settings
    for number, line in enumerate(text.split("\n"), 1):
        line = re.split("[;#]", line)[0].strip()
        if section := _INI_SECTION.fullmatch(line):
            table = settings
            for name in section[1].split("."):
                if not isinstance(table.get(name), dict):
                    table[name] = {}
                table = table[name]
        elif entry := _INI_ENTRY.fullmatch(line):
            value = "true" if entry[2] is None else entry[2].strip().strip("\"'")
            table[entry[1]] = _INI_WORDS.get(value, value)
        elif line:
            raise ValueError(f"line {number} is neither JSON nor INI; mend it")
    return settings


def _merge(settings: dict[str, Any], over: dict[str, Any]) -> None:
    for name, value in over.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            _merge(settings[name], value)
        else:
            settings[name] = value


def _access_in(settings: dict[str, Any]) -> AccessSettings:
    caps = settings.get("caps", {})
    if not isinstance(caps, dict) or any(name.startswith("caps.") for name in settings):
        raise ValueError("its caps are not a section that holds shs; write them as one")
    if caps.get("sign") is not None:
        raise ValueError("it sets caps.sign, which is not supported; stay with the old program")
    try:
        key = None if caps.get("shs") is None else parse_caps(caps["shs"])
    except InvalidInputError:
        raise ValueError("its caps.shs is not 32 bytes of base64; mend it") from None
    match settings:
        case {"conn": {"firewall": {"rejectUnknown": refuses}}}:
            return AccessSettings(key, bool(refuses), _is_local(settings))
    return AccessSettings(key, False, _is_local(settings))


def _is_local(settings: dict[str, Any]) -> bool:
    match settings:
        case {"connections": {"incoming": {"net": list(listeners)}}}:
            return not any(map(_is_public, listeners))
        case {"connections": {"incoming": dict()}}:
            return True
    return not _is_public({"scope": "public", "host": settings.get("host")})


def _is_public(listener: object) -> bool:
    if not isinstance(listener, dict) or "public" not in str(listener.get("scope")):
        return False
    return not is_loopback(str(listener.get("host")))
