"""The addresses of SSB peers that listen for WebSockets: `ws://HOST:PORT/PATH~shs:KEY`."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.sockets import format_host_port
from ebt_node.netproto.ssb import address as tcp

_SCHEME = re.compile(r"wss?://", re.IGNORECASE)
_URL = re.compile(r"(?P<scheme>wss?)://(?P<place>[^/]*)(?P<path>/.*)?", re.IGNORECASE)
# What a request line may hold, less the `;` and `~` that SSB's addresses give a meaning.
_PATH = re.compile(r"[\w/.%!$&*+,=:@?-]*", re.ASCII)
_CURE = "write it as ws://HOST:PORT~shs:KEY, or with wss://"


class WsUrl(NamedTuple):
    is_secure: bool
    host: str
    port: int
    # Empty, or with its leading slash. A proxy may choose a server by it.
    path: str = ""

    def __str__(self) -> str:
        place = format_host_port(self.host, self.port)
        place = place.removesuffix(f":{_default_port(self.is_secure)}")
        return f"{'wss' if self.is_secure else 'ws'}://{place}{self.path}"


@dataclass(frozen=True, slots=True)
class WsAddress:
    """Where an SSB peer takes WebSockets, and the key that must answer there."""

    url: WsUrl
    key: bytes
    # These two are as in a TCP address.
    seed: bytes | None = field(default=None, repr=False)
    caps: bytes | None = field(default=None, repr=False)
    # Dial this, and look nothing up. The name is still needed, for HTTP and for TLS.
    ip: str | None = None

    @property
    def id(self) -> str:
        return tcp.feed_id(self.key)

    @property
    def host(self) -> str:
        return self.url.host

    @property
    def port(self) -> int:
        return self.url.port

    def __str__(self) -> str:
        return f"{self.url}{tcp.format_key(self.key)}"


# An SSB peer's address that has a host.
DirectAddress = tcp.Address | WsAddress


def parse_direct(text: str) -> DirectAddress | None:
    """One alternative of an address. None if it is for neither TCP nor a WebSocket."""
    if not _SCHEME.match(text):
        return tcp.parse_alternative(text)
    url, found, secrets = text.partition("~shs:")
    if not found and "~" in text:  # Some other handshake than SSB's.
        return None
    if not found:
        raise InvalidInputError(f"the address lacks ~shs: and the peer's key; {_CURE}")
    return WsAddress(parse_url(url), *tcp.parse_key_and_seed(secrets))


def parse_url(text: str) -> WsUrl:
    if not (found := _URL.fullmatch(text)) or not found["place"]:
        raise InvalidInputError("a WebSocket's URL has the form ws://HOST:PORT or wss://HOST")
    if not _PATH.fullmatch(path := found["path"] or ""):
        raise InvalidInputError("the path of a WebSocket's URL has a character to write as %XX")
    is_secure = found["scheme"].lower() == "wss"
    host, port = tcp.parse_host_port(found["place"], _default_port(is_secure))
    return WsUrl(is_secure, host, tcp.parse_port(str(port), lowest=1), path if path != "/" else "")


def _default_port(is_secure: bool) -> int:
    return 443 if is_secure else 80
