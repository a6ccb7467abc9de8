"""One exchange of JSON with a room's web server. An error names the host, and never the link."""

import socket
from collections.abc import Sequence
from typing import Any

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from ebt_node.errors import InvalidInputError, NetworkError, RemoteError
from ebt_node.netproto import sockets
from ebt_node.netproto.ssb import muxrpc

ANSWER_SECONDS = 20.0
MAX_ANSWER_BYTES = 64 << 10
# go-ssb-room uses both.
_SUCCESS = ("success", "successful")


class _KnownHosts(AbstractResolver):
    """Gives the addresses that have been vetted, since a second lookup could differ."""

    def __init__(self, ips: Sequence[str]) -> None:
        self._ips = ips

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=ip,
                port=port,
                family=socket.AF_INET6 if ":" in ip else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST,
            )
            for ip in self._ips
        ]

    async def close(self) -> None:
        pass


def parse_url(text: str) -> URL:
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.raw_host and url.port:
            return url
    except (ValueError, IndexError):  # yarl raises the second for an empty host.
        pass
    raise InvalidInputError("the room's link is no http:// or https:// URL with a host")


async def exchange(url: URL, ips: Sequence[str], body: object) -> dict[str, Any]:
    """POST the body, or GET if there is none. No redirect is followed: it may lead anywhere."""
    room = f"the room at {url.raw_host}"
    try:
        status, data = await _request(url, ips, body)
    except TimeoutError:
        raise NetworkError(f"{room} did not answer in {ANSWER_SECONDS:g} s") from None
    except aiohttp.ClientConnectorCertificateError as error:
        cause = sockets.describe(error.certificate_error)  # type: ignore[arg-type]
        raise NetworkError(f"cannot reach {room}: {cause}") from None
    except aiohttp.ClientConnectorError as error:
        raise NetworkError(f"cannot reach {room}: {sockets.describe(error.os_error)}") from None
    except (aiohttp.ClientError, OSError, ValueError):
        raise NetworkError(f"{room} gave no whole answer in HTTP") from None
    try:
        answer = muxrpc.Packet(muxrpc.BodyKind.JSON, data).json()
    except NetworkError:
        answer = None
    if not isinstance(answer, dict) or "status" not in answer:
        raise NetworkError(f"{room} answered with HTTP {status}, and not as a room does")
    if answer["status"] not in _SUCCESS:
        raise RemoteError(f"{room} refuses the link: {muxrpc.quote(answer.get('error'))}")
    return answer


async def _request(url: URL, ips: Sequence[str], body: object) -> tuple[int, bytes]:
    method, url = ("GET", url.update_query(encoding="json")) if body is None else ("POST", url)
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_KnownHosts(ips)),
            timeout=aiohttp.ClientTimeout(total=ANSWER_SECONDS),
            headers={"Accept": "application/json", "Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as session,
        session.request(method, url, json=body, allow_redirects=False) as response,
    ):
        data = b""
        async for piece in response.content.iter_any():
            if len(data := data + piece) > MAX_ANSWER_BYTES:
                raise NetworkError(f"the room's answer is over {MAX_ANSWER_BYTES:,} bytes")
        return response.status, data
