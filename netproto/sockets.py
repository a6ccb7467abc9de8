"""What every transport does with TCP: look up a host, open a socket, and bind one."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeVar, cast

from ebt_node.errors import NetworkError

NO_TOR = "an onion address needs Tor, which this node does not use; ask for another address"

_LISTEN_CURES = {
    errno.EADDRINUSE: "the port is in use; stop what holds it, or give another, as with --listen",
    errno.EADDRNOTAVAIL: "this machine has no such address; choose one of its own",
    errno.EACCES: "permission denied; choose a port above 1023",
}

Item = TypeVar("Item")

# Opens a byte stream and connects the protocol to it, as `loop.create_connection` does.
Opener = Callable[[asyncio.Protocol], Awaitable[object]]
# Awaited when a dialled peer first answers, before we prove who we are. That proof makes the peer
# take this connection in place of any other, so of several attempts only one at a time may send it.
Turn = Callable[[], Awaitable[None]]
_Place = tuple[socket.AddressFamily, tuple[str, int]]


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_onion(host: str) -> bool:
    return host.lower().rstrip(".").endswith(".onion")


def origin_of(host: str) -> str:
    """What counts as one host. Whoever has one IPv6 address has its whole /64."""
    if ":" not in host:
        return host
    return str(ipaddress.ip_network((host.partition("%")[0], 64), strict=False))


def oldest_of_busiest(hosts: Mapping[Item, str]) -> Item:
    """Whom to drop of these, which come oldest first. Refusing newcomers would let a flood win."""
    origins = {item: origin_of(host) for item, host in hosts.items()}
    counts = Counter(origins.values())
    return max(origins, key=lambda item: counts[origins[item]])


class Tls(NamedTuple):
    context: ssl.SSLContext
    # The name that the server's certificate must have.
    name: str


def tcp_opener(
    host: str, port: int, seconds: float, family: int = 0, tls: Tls | None = None
) -> Callable[[asyncio.BaseProtocol], Awaitable[None]]:
    async def open_tcp(protocol: asyncio.BaseProtocol) -> None:
        sock = await _open_socket(await look_up(host, port, family), seconds)
        context, name = tls or (None, None)
        await asyncio.get_running_loop().create_connection(
            lambda: protocol, sock=sock, ssl=context, server_hostname=name
        )

    return open_tcp


async def _open_socket(places: list[_Place], seconds: float) -> socket.socket:
    """Try each address of the host. asyncio can too, but it merges their errors into one text."""
    loop = asyncio.get_running_loop()
    errors = []
    for family, place in places:
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(family))
                sock.setblocking(False)
                async with asyncio.timeout(seconds / min(len(places), 2)):
                    await loop.sock_connect(sock, place)
                on_failure.pop_all()
                return sock
        except OSError as error:
            errors.append(error)
    raise errors[0]


async def look_up(host: str, port: int, family: int = 0) -> list[_Place]:
    """The host's addresses, IPv4 first. A numeric host costs no thread.

    Every lookup goes through here, since to ask DNS for an onion name gives it away (RFC 7686).
    """
    if is_onion(host.encode("idna").decode()):
        raise NetworkError(NO_TOR)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await asyncio.get_running_loop().getaddrinfo(
            host, port, family=family, type=socket.SOCK_STREAM
        )
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [(entry[0], cast(tuple[str, int], entry[4])) for entry in found]


async def bind(host: str, port: int) -> socket.socket:
    try:
        family, place = (await look_up(host, port))[0]
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(place, family=family, dualstack_ipv6=both)
    except (socket.gaierror, UnicodeError):
        cause = "the host is unknown; give an address of this machine"
    except OSError as error:
        cause = _LISTEN_CURES.get(error.errno or 0) or describe(error)
    raise NetworkError(f"cannot listen on {format_host_port(host, port)}: {cause}")


def describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({error.verify_message});"
            " if it is from an authority of your own, name that one's file in SSL_CERT_FILE"
        )
    if isinstance(error, ssl.SSLError):
        return "it does not speak TLS as expected; check the port, and whether it has TLS at all"
    return os.strerror(error.errno).lower() if error.errno else str(error) or "it hung up"


def set_option(transport: asyncio.Transport, level: int, name: str, value: int) -> None:
    sock = transport.get_extra_info("socket")
    if sock is not None and hasattr(socket, name):
        with contextlib.suppress(OSError):  # The kernel lacks it, or the peer has reset.
            sock.setsockopt(level, getattr(socket, name), value)
