"""The multiaddrs that this node can dial: a host, a TCP port and perhaps a peer id."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Self

from ebt_node import pasted
from ebt_node.errors import InvalidInputError, ProtocolError
from ebt_node.netproto.libp2p.keys import format_peer_id, is_peer_id, parse_peer_id
from ebt_node.netproto.libp2p.protobuf import decode_varint, encode_varint, prefixed

MAX_MULTIADDR_CHARS = 512
MAX_HOST_CHARS = 253

_HOST_CODES = {"ip4": 4, "ip6": 41, "dns": 53, "dns4": 54, "dns6": 55}
_HOST_KINDS = {code: kind for kind, code in _HOST_CODES.items()}
_IP_BYTES = {"ip4": 4, "ip6": 16}
_TCP = encode_varint(6)
_P2P = encode_varint(421)
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_PORT = re.compile(r"[0-9]{1,5}")


@dataclass(frozen=True, slots=True)
class Multiaddr:
    """The address of a libp2p peer, such as /ip4/192.0.2.1/tcp/4001/p2p/ID."""

    kind: str
    """ip4, ip6, dns, dns4 or dns6."""
    host: str
    port: int
    peer_id: bytes | None = None

    @property
    def id(self) -> str:
        return format_peer_id(self.peer_id or b"")

    @classmethod
    def of(cls, host: str, port: int, peer_id: bytes | None = None) -> Self:
        """The address of an IP address or a host name."""
        try:
            kind = f"ip{ip_address(host).version}"
        except ValueError:
            kind = "dns"
        try:
            return cls(kind, _checked_host(kind, host.partition("%")[0]), port, peer_id)
        except ValueError as error:
            raise InvalidInputError(f"{error}; give an IP address or a host name") from None

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            if len(text) > MAX_MULTIADDR_CHARS:
                raise ValueError(f"it is longer than {MAX_MULTIADDR_CHARS} characters")
            return cls._from_parts(pasted.unwrap(text).strip("/").split("/"))
        except ValueError as error:
            raise InvalidInputError(
                f"{text[:100]!r} is not a usable multiaddr: {error}; "
                "write it as /ip4/HOST/tcp/PORT/p2p/ID"
            ) from None

    @classmethod
    def _from_parts(cls, parts: list[str]) -> Self:
        kind, host, transport, port = [*parts, "", "", ""][:4]
        if kind not in _HOST_CODES:
            raise ValueError("it must start with /ip4, /ip6, /dns, /dns4 or /dns6")
        host = _checked_host(kind, host)
        if transport != "tcp":
            raise ValueError("only /tcp may follow the host")
        if not _PORT.fullmatch(port) or int(port) > 65535:
            raise ValueError("the port must be 0 to 65535")
        match parts[4:]:
            case []:
                return cls(kind, host, int(port))
            case ["p2p" | "ipfs", peer]:
                try:
                    return cls(kind, host, int(port), parse_peer_id(peer))
                except InvalidInputError:
                    raise ValueError("its peer id is mistyped or cut short") from None
        raise ValueError("only /p2p/ID may follow the port")

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """Read the binary form. None if it is malformed, or of another transport such as QUIC."""
        try:
            code, at = decode_varint(data)
            kind = _HOST_KINDS[code]
            size, at = (_IP_BYTES[kind], at) if kind in _IP_BYTES else decode_varint(data, at)
            packed, rest = data[at : at + size], data[at + size :]
            host = str(ip_address(packed)) if kind in _IP_BYTES else packed.decode()
            host = _checked_host(kind, host)
        except (LookupError, ValueError, ProtocolError):
            return None
        peer_id = rest[4 + len(_P2P) :]
        address = cls(kind, host, int.from_bytes(rest[1:3]), peer_id or None)
        if address.encode() != data or (peer_id and not is_peer_id(peer_id)):
            return None
        return address

    def encode(self) -> bytes:
        is_ip = self.kind in _IP_BYTES
        host = ip_address(self.host).packed if is_ip else prefixed(self.host.encode())
        peer = _P2P + prefixed(self.peer_id) if self.peer_id else b""
        return encode_varint(_HOST_CODES[self.kind]) + host + _TCP + self.port.to_bytes(2) + peer

    def __str__(self) -> str:
        peer = f"/p2p/{format_peer_id(self.peer_id)}" if self.peer_id else ""
        return f"/{self.kind}/{self.host}/tcp/{self.port}{peer}"


def is_multiaddr(text: object) -> bool:
    """Whether this is meant as one. It may yet fail to parse."""
    return isinstance(text, str) and pasted.unwrap(text).startswith("/")


def _checked_host(kind: str, host: str) -> str:
    try:
        if kind == "ip4":
            return str(IPv4Address(host))
        if kind == "ip6" and "%" not in host:
            return str(IPv6Address(host.removeprefix("[").removesuffix("]")))
    except ValueError:
        pass
    if kind not in _IP_BYTES and len(host) <= MAX_HOST_CHARS and _HOST_NAME.fullmatch(host):
        return host
    raise ValueError(f"{host[:60]!r} is not a valid {kind} host")
