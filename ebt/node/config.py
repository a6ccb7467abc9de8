"""A node's settings: the defaults, under `config.toml`, under the environment, under arguments."""

import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.libp2p.keys import key_name, parse_peer_id, resembles_peer_id
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_caps, parse_host_port
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.replication.settings import Settings
from ebt_node.storage import ids
from ebt_node.storage.textfiles import read_text

DEFAULT_PORT = 8008
MAX_HOPS = 16

Section = TypeVar("Section")


@dataclass(frozen=True, slots=True)
class Config:
    # HOST:PORT to listen on for SSB peers, HTTP and libp2p peers. None is nowhere.
    listen: str | None = None
    http: str | None = None
    libp2p: str | None = None
    # HOST[:PORT] to give out, if not the one listened on.
    external: str | None = None
    caps: str = ids.to_base64(MAIN_NETWORK)
    hops: int = 2
    # Patterns, such as "sensor-*", of the named logs to fetch for every feed that is fetched.
    logs: tuple[str, ...] = ()
    connect: tuple[str, ...] = ()
    join: tuple[str, ...] = ()
    # If not empty, the only peers that we talk to.
    allow: tuple[str, ...] = ()
    router: str = "gossipsub"
    lan: bool = False
    # Past this many bytes of records, the farthest feeds are dropped. 0 is no limit.
    disk_budget: int = 0
    limits: TransportLimits = field(default_factory=TransportLimits)
    replication: Settings = field(default_factory=Settings)
    # Checked by the parts that use them, with `section`.
    topics: dict[str, Any] = field(default_factory=dict)
    pub: dict[str, Any] = field(default_factory=dict)
    logging: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for place in (self.listen, self.http, self.libp2p, self.external):
            if place is not None:
                parse_host_port(place, DEFAULT_PORT)
        parse_caps(self.caps)
        object.__setattr__(self, "allow", tuple(map(parse_key_name, self.allow)))
        if self.hops > MAX_HOPS:
            raise InvalidInputError(f"hops is {self.hops}, over the limit of {MAX_HOPS}")


def parse_key_name(text: str) -> str:
    """Read a feed id or a libp2p peer id. An ed25519 key comes back as its feed id either way."""
    return key_name(parse_peer_id(text)) if resembles_peer_id(text) else ids.parse_feed_id(text)


def load(path: Path | None, arguments: Mapping[str, object]) -> Config:
    """An argument that is None is not given."""
    stored = _read(path) if path is not None and path.exists() else {}
    try:
        section(Config, stored)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    merged = stored | _environment()
    for name, value in arguments.items():
        below = merged.get(name)
        if isinstance(value, Mapping) and isinstance(below, dict):
            merged[name] = below | dict(value)
        elif value is not None:
            merged[name] = value
    return section(Config, merged)


def section(kind: type[Section], values: Mapping[str, object], prefix: str = "") -> Section:
    """Build a dataclass of settings, refusing by name each key or value that does not fit."""
    types = get_type_hints(kind)
    for name in values:
        if name not in types:
            close = difflib.get_close_matches(name, types, n=1)
            cure = f"did you mean {close[0]}?" if close else f"choose from {', '.join(types)}"
            raise InvalidInputError(f"there is no setting {prefix + name!r}; {cure}")
    return kind(**{key: _checked(types[key], value, prefix + key) for key, value in values.items()})


def _checked(kind: Any, value: object, name: str) -> object:
    if isinstance(value, Mapping) and hasattr(kind, "__dataclass_fields__"):
        return section(kind, value, f"{name}.")
    if kind == tuple[str, ...] and isinstance(value, str | list | tuple):
        value = (value,) if isinstance(value, str) else tuple(value)
    description, fits = _KINDS.get(kind, ("a table", lambda _: False))
    if not fits(value):
        raise InvalidInputError(f"the setting {name} must be {description}, not {value!r}")
    return value


_KINDS: dict[object, tuple[str, Callable[[Any], bool]]] = {
    bool: ("true or false", lambda value: type(value) is bool),
    int: ("a whole number from 0", lambda value: type(value) is int and value >= 0),
    float: ("a number from 0", lambda value: type(value) in (int, float) and value >= 0),
    str: ("text", lambda value: isinstance(value, str)),
    str | None: ("text", lambda value: isinstance(value, str)),
    tuple[str, ...]: (
        "a list of texts",
        lambda value: isinstance(value, tuple) and all(isinstance(item, str) for item in value),
    ),
    dict[str, Any]: ("a table", lambda value: isinstance(value, dict)),
}


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}") from None


def _environment() -> dict[str, object]:
    """EBT_NODE_HOPS=3 and the like. A list is split at commas."""
    types = get_type_hints(Config)
    found: dict[str, object] = {}
    for name in (setting.name for setting in fields(Config)):
        text = os.environ.get(f"EBT_NODE_{name.upper()}", "").strip()
        if not text:
            continue
        if types[name] is int and text.isdecimal():
            found[name] = int(text)
        elif types[name] is bool:
            found[name] = {"1": True, "true": True, "0": False, "false": False}.get(text, text)
        elif types[name] == tuple[str, ...]:
            found[name] = [item.strip() for item in text.split(",")]
        else:
            found[name] = text
    return found
