"""What a node can be set to, and the check of each value."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, TypeVar, get_args, get_type_hints

from ebt_node import pasted, spelling
from ebt_node.checks import check_range
from ebt_node.config.origins import parse_origin
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.addresses import parse_addresses, parse_ssb_addresses
from ebt_node.netproto.libp2p.keys import key_name, parse_peer_id, resembles_peer_id
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_caps, parse_host_port
from ebt_node.netproto.ssb.blobs import MAX_COMMON_BYTES
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.netproto.ssb.ws_address import parse_url
from ebt_node.replication.settings import Settings
from ebt_node.storage.keys import ids

DEFAULT_PORT = 8008
# Where ssb-ws listens, and so where SSB's browser apps look first.
DEFAULT_WS_PORT = 8989
MAX_HOPS = 16
LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")

Section = TypeVar("Section")

# A comma in a pattern's [brackets] separates nothing.
_SEPARATOR = re.compile(r",(?![^\[]*\])")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([KMGT])(i?)B", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True, slots=True)
class Logging:
    """The `[logging]` table."""

    level: str = "info"
    format: str = "text"

    def __post_init__(self) -> None:
        for name, choices in (("level", LOG_LEVELS), ("format", LOG_FORMATS)):
            object.__setattr__(self, name, value := getattr(self, name).lower())
            if value not in choices:
                raise InvalidInputError(
                    f"the setting logging.{name} is {value!r}; {spelling.cure(value, choices)}"
                )


@dataclass(frozen=True, slots=True)
class PubSettings:
    """The `[pub]` table: limits on blobs, and how many other pubs and attendants to dial."""

    max_blob_bytes: int = MAX_COMMON_BYTES
    # All blobs together. Nothing is fetched past it, and 0 fetches none.
    blob_budget: int = 1 << 30
    # The blobs that feeds within this many hops name are fetched.
    blob_hops: int = 1
    # Fetch what a peer wants and we lack, if we replicate that peer's feed.
    relay_wants: bool = True
    # Stay connected to this many of the pubs that `pub` messages name.
    dial_pubs: int = 0
    # Dial them, and the rooms that links name, at loopback and private addresses too.
    private_pubs: bool = False
    # Dial up to this many of those who attend our rooms, and whose feeds we fetch.
    dial_attendants: int = 32

    def __post_init__(self) -> None:
        # A blob is checked in memory.
        check_range(self, "max_blob_bytes", low=1, high=256 << 20)
        check_range(self, "dial_pubs", high=64)
        check_range(self, "dial_attendants", high=256)


@dataclass(frozen=True, slots=True)
class Config:
    """Every key of `config.toml`, with its default."""

    # HOST:PORT to listen on for SSB peers, HTTP and libp2p peers. None is nowhere.
    listen: str | None = None
    http: str | None = None
    libp2p: str | None = None
    # The same for SSB peers that come by WebSocket. With a certificate's file, that is wss.
    ws: str | None = None
    ws_certificate: str | None = None
    ws_key: str | None = None
    # The URL to give out for it, such as that of a proxy.
    ws_external: str | None = None
    # Let peers find each other here, and tunnel to each other.
    room: bool = False
    # More names by which the HTTP API may be reached, such as that of a proxy.
    http_hosts: tuple[str, ...] = ()
    # The web apps, such as "https://app.example.org", whose pages may call it with a token.
    http_origins: tuple[str, ...] = ()
    # HOST[:PORT] to give out, if not the one listened on.
    external: str | None = None
    caps: str = ids.to_base64(MAIN_NETWORK)
    hops: int = 2
    # Patterns, such as "sensor-*", of the named logs to fetch for every feed that is fetched.
    logs: tuple[str, ...] = ()
    # The feeds that every new private log is shared with.
    readers: tuple[str, ...] = ()
    connect: tuple[str, ...] = ()
    join: tuple[str, ...] = ()
    # The only peers that we talk to. None is everyone, and an empty list is nobody.
    allow: tuple[str, ...] | None = None
    # A feed's id, or "me". Only it and those it follows may connect, besides any in `allow`.
    members_of: str | None = None
    # A member counts as silent once nothing has been heard of it for this long.
    silent_minutes: float = 60
    router: str = "gossipsub"
    lan: bool = False
    # Past this many bytes of records, the farthest feeds are dropped. 0 is no limit.
    disk_budget: int = 0
    # Nothing is fetched into the last so many bytes of the disk. None is a share of its size.
    disk_reserve: int | None = None
    # Obey `trim --everywhere` also for a log that this node has given receipts for.
    honour_trims: bool = False
    limits: TransportLimits = field(default_factory=TransportLimits)
    replication: Settings = field(default_factory=Settings)
    logging: Logging = field(default_factory=Logging)
    pub: PubSettings = field(default_factory=PubSettings)
    # Read by `topic_settings`, whose imports are too slow for a node that only reads.
    topics: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for place in (self.listen, self.http, self.libp2p, self.ws, self.external):
            if place is not None:
                parse_host_port(place, DEFAULT_PORT)
        if self.ws_external is not None:
            self._normalise("ws_external", lambda url: str(parse_url(url)))
        if self.ws_key is not None and self.ws_certificate is None:
            raise InvalidInputError("the setting ws_key needs ws_certificate beside it")
        object.__setattr__(self, "http_origins", tuple(map(parse_origin, self.http_origins)))
        parse_caps(self.caps)
        if self.allow is not None:
            self._normalise("allow", lambda keys: tuple(map(parse_key_name, keys)))
        if self.members_of is not None:
            self._normalise("members_of", _parse_feed_or_me)
        self._normalise("readers", lambda feeds: tuple(map(ids.parse_feed_id, feeds)))
        for address in self.connect:
            parse_addresses(address)
        for address in self.join:
            parse_ssb_addresses(address)
        if self.hops > MAX_HOPS:
            raise InvalidInputError(f"hops is {self.hops}, over the limit of {MAX_HOPS}")

    @property
    def on_private_network(self) -> bool:
        return parse_caps(self.caps) != MAIN_NETWORK

    @property
    def refuses_strangers(self) -> bool:
        return self.allow is not None or self.members_of is not None

    def members_feed(self, own_id: str) -> str | None:
        return own_id if self.members_of == "me" else self.members_of

    def _normalise(self, name: str, parse: Callable[[Any], object]) -> None:
        try:
            object.__setattr__(self, name, parse(getattr(self, name)))
        except InvalidInputError as error:
            raise InvalidInputError(f"in the setting {name}, {error}") from None


def _parse_feed_or_me(text: str) -> str:
    return "me" if pasted.unwrap(text) == "me" else ids.parse_feed_id(text)


def parse_key_name(text: str) -> str:
    """Read a feed id or a libp2p peer id. An ed25519 key comes back as its feed id either way."""
    return key_name(parse_peer_id(text)) if resembles_peer_id(text) else ids.parse_feed_id(text)


def split_list(*texts: str) -> tuple[str, ...]:
    """The items of a list that was written as text, with commas between them."""
    items = (item.strip() for text in texts for item in _SEPARATOR.split(text))
    return tuple(filter(None, items))


def section(kind: type[Section], values: Mapping[str, object], prefix: str = "") -> Section:
    """Build a dataclass of settings, refusing by name each key or value that does not fit."""
    types = get_type_hints(kind)
    for name in values:
        if name not in types:
            cure = spelling.cure(name, types)
            if prefix and name in Config.__annotations__:
                cure = f"move {name} above the first [table]"
            raise InvalidInputError(f"there is no setting {prefix + name!r}; {cure}")
    return kind(**{key: _checked(types[key], value, prefix + key) for key, value in values.items()})


def _checked(kind: Any, value: object, name: str) -> object:
    kind = without_none(kind)
    if isinstance(value, Mapping) and hasattr(kind, "__dataclass_fields__"):
        return section(kind, value, f"{name}.")
    if kind == tuple[str, ...] and isinstance(value, str | list | tuple):
        value = split_list(value) if isinstance(value, str) else tuple(value)
    is_size = kind is int and name.endswith(("bytes", "budget", "reserve"))
    if is_size and isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
        unit = (1024 if size[3] else 1000) ** ("KMGT".index(size[2].upper()) + 1)
        value = round(float(size[1]) * unit)
    description, fits = _KINDS.get(kind, ("a table", lambda _: False))
    if not fits(value):
        raise InvalidInputError(f"the setting {name} must be {description}, not {value!r}")
    return value


def without_none(kind: Any) -> Any:
    """None stands for a setting that is not given, so it is never a value."""
    return get_args(kind)[0] if isinstance(kind, UnionType) else kind


_KINDS: dict[object, tuple[str, Callable[[Any], bool]]] = {
    bool: ("true or false", lambda value: type(value) is bool),
    int: ("a whole number from 0", lambda value: type(value) is int and value >= 0),
    float: ("a number from 0", lambda value: type(value) in (int, float) and value >= 0),
    str: ("text", lambda value: isinstance(value, str)),
    tuple[str, ...]: (
        "a list of texts",
        lambda value: isinstance(value, tuple) and all(isinstance(item, str) for item in value),
    ),
    dict[str, Any]: ("a table", lambda value: isinstance(value, dict)),
}
