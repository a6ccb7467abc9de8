"""Peer addresses and network keys, as people paste them."""

import base64
import ipaddress
import re
from dataclasses import dataclass, field

from ebt_node import pasted
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.sockets import NO_TOR

MAIN_NETWORK = base64.b64decode("1KHLiKZvAvjbY1ziZEHMXawbCEIM6qwjCDm3VYRan/s=")
EVERY_INTERFACE = "0.0.0.0"
MAX_ADDRESS_CHARS = 4096
MAX_HOST_CHARS = 253
MAX_PORT = 65535

_KEY = re.compile(r"[A-Za-z0-9+/]{43}=")
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?")
_OLD_FORM = re.compile(r"(?P<place>[^@~]*):@(?P<key>[^.]*)\.ed25519(~(?P<seed>.*))?")
_CURE = "write it as net:HOST:PORT~shs:KEY"


@dataclass(frozen=True, slots=True)
class Address:
    """Where an SSB peer listens on TCP, and the key that must answer there."""

    host: str
    port: int
    key: bytes
    seed: bytes | None = field(default=None, repr=False)  # Dial as the identity made from this.
    caps: bytes | None = field(default=None, repr=False)  # Dial on this network, not the node's.

    @property
    def id(self) -> str:
        return feed_id(self.key)

    def __str__(self) -> str:
        return f"net:{self.host}:{self.port}{format_key(self.key)}"


def feed_id(key: bytes) -> str:
    return f"@{base64.b64encode(key).decode()}.ed25519"


def format_key(key: bytes) -> str:
    """How every SSB address ends."""
    return f"~shs:{base64.b64encode(key).decode()}"


def alternatives(text: str) -> list[str]:
    """The parts of an address that offers several ways to one peer, with `;` between them."""
    return [part for part in "".join(_unwrap(text, "address").split()).split(";") if part]


def parse_alternative(text: str) -> Address | None:
    """None if it is of another transport than TCP. Errors never quote a key or a seed."""
    if old := _OLD_FORM.fullmatch(text):
        seed = "" if old["seed"] is None else f":{old['seed']}"
        return _address(old["place"], old["key"] + seed)
    return _parse_net(text.removeprefix("net:")) if text.startswith("net:") else None


def parse_address(text: str) -> Address:
    """The first TCP address among the alternatives."""
    parts = alternatives(text)
    if address := next(filter(None, map(parse_alternative, parts)), None):
        return address
    if not (text := ";".join(parts)):
        raise InvalidInputError(f"the address is empty; {_CURE}")
    if text.startswith("onion:"):
        raise InvalidInputError(NO_TOR)
    if pasted.is_invite(text) and "~" not in text:
        raise InvalidInputError(pasted.IS_AN_INVITE)
    if "~" in text:
        raise InvalidInputError(f"the address offers no transport that will do; {_CURE}")
    if text.startswith("@"):
        raise InvalidInputError(f"that is a feed id, not an address with a host and port; {_CURE}")
    raise InvalidInputError(f"the address lacks net: or the peer's key; {_CURE}")


def parse_host_port(text: str, default_port: int | None = None) -> tuple[str, int]:
    """Read HOST:PORT, [IPV6]:PORT or :PORT, which means every interface. The port may be 0."""
    text = _unwrap(text, "host and port")
    if not text:
        raise InvalidInputError("the host and port are empty; write them as HOST:PORT")
    if text.isdecimal():
        raise InvalidInputError(f"{text[:20]} has no host; write it as HOST:PORT or :PORT")
    if ":" not in text or text.endswith("]") or _is_ipv6(text):
        host = _parse_host(text)
        if default_port is None:
            raise InvalidInputError(f"{host} has no port; write it as HOST:PORT or [IPV6]:PORT")
        return host, default_port
    host, _, port = text.rpartition(":")
    return _parse_host(host.strip() or EVERY_INTERFACE), parse_port(port.strip(), lowest=0)


def parse_caps(text: str) -> bytes:
    return parse_key(_unwrap(text, "network key"), "the network key")


def _unwrap(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"the {what} must be text, not {type(text).__name__}")
    if len(text) > MAX_ADDRESS_CHARS:
        raise InvalidInputError(f"the {what} is longer than {MAX_ADDRESS_CHARS} characters")
    return pasted.unwrap(text)


def _parse_net(text: str) -> Address:
    place, found, secrets = text.partition("~shs:")
    if not found:
        raise InvalidInputError(f"the address lacks ~shs: and the peer's key; {_CURE}")
    return _address(place, secrets)


def _address(place: str, secrets: str) -> Address:
    host, found, port = place.rpartition(":")
    if not found:
        raise InvalidInputError(f"the address lacks a port; {_CURE}")
    return Address(_parse_host(host), parse_port(port, lowest=1), *parse_key_and_seed(secrets))


def parse_key_and_seed(text: str) -> tuple[bytes, bytes | None]:
    """Read what follows `~shs:`."""
    key, has_seed, seed = text.partition(":")
    return (
        parse_key_or_id(key, "the key in the address"),
        parse_key(seed, "the seed in the address") if has_seed else None,
    )


def _parse_host(text: str) -> str:
    host = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if len(host) > MAX_HOST_CHARS or not (_HOST_NAME.fullmatch(host) or _is_ipv6(host)):
        raise InvalidInputError(f"the host {text[:40]!r} is neither a name nor an IP address")
    return host


def _is_ipv6(text: str) -> bool:
    address, has_zone, zone = text.partition("%")
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        return False
    return not has_zone or _HOST_NAME.fullmatch(zone) is not None


def parse_port(text: str, lowest: int) -> int:
    if not (text.isascii() and text.isdecimal() and lowest <= int(text) <= MAX_PORT):
        raise InvalidInputError(
            f"the port {text[:20]!r} is not a number from {lowest} to {MAX_PORT}"
        )
    return int(text)


def parse_key(text: str, what: str) -> bytes:
    if not _KEY.fullmatch(text):
        raise InvalidInputError(
            f"{what} is not 32 bytes in base64; copy all 44 characters, with the final ="
        )
    return base64.b64decode(text)


def parse_key_or_id(text: str, what: str) -> bytes:
    return parse_key(text.removeprefix("@").removesuffix(".ed25519"), what)
