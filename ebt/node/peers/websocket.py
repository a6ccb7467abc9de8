"""The transport of `ws://` and `wss://` addresses."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from socket import socket

from ebt_node.config.settings import DEFAULT_PORT, DEFAULT_WS_PORT, Config
from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto import sockets
from ebt_node.netproto.addresses import PeerAddress
from ebt_node.netproto.interfaces import dialable_hosts, is_every_interface, limited_reach
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.netproto.ssb.transport import Listener
from ebt_node.netproto.ssb.ws_address import WsAddress, WsUrl, parse_url
from ebt_node.node.peers.peer import Peer
from ebt_node.node.peers.ssb import SsbPeer, Upgrader
from ebt_node.node.peers.transport import OWN_ADDRESS
from ebt_node.node.runtime import Tasks

# How long to leave the port alone when the process has no descriptor to spare.
ACCEPT_RETRY_SECONDS = 1.0


class WebSocketTransport:
    """SSB's secret handshake over a WebSocket, with or without TLS beneath it."""

    def __init__(self, upgrader: Upgrader, config: Config, home: Path | None) -> None:
        """A relative path in `config` starts from `home`."""
        self._upgrader = upgrader
        self._config = config
        self._home = home or Path()
        self._tasks = Tasks()
        self._listener: Listener | None = None
        self._bound: tuple[str, int] | None = None
        self._server_tls: ssl.SSLContext | None = None

    def can_dial(self, address: PeerAddress) -> bool:
        return isinstance(address, WsAddress)

    async def dial(self, address: PeerAddress, turn: sockets.Turn) -> SsbPeer:
        assert isinstance(address, WsAddress)
        if address in self.addresses():
            raise InvalidInputError(OWN_ADDRESS)
        url, seconds = address.url, self._upgrader.limits.handshake_seconds
        tls = sockets.Tls(self._client_tls, url.host) if url.is_secure else None
        open_socket = sockets.tcp_opener(address.ip or url.host, url.port, seconds, tls=tls)

        async def open_websocket(protocol: asyncio.Protocol) -> None:
            from ebt_node.netproto.websocket import WebSocket  # Most nodes never load it.

            websocket = WebSocket.client(str(url))
            await open_socket(websocket)
            await websocket.open(protocol)

        return await self._upgrader.dial(
            address, open_websocket, str(url), turn, address.seed, address.caps
        )

    async def listen(self, accept: Callable[[Peer], None]) -> None:
        if self._config.ws is None:
            return

        def accept_with_true_host(peer: Peer) -> None:
            # A near host may be a proxy or a browser, which speaks for someone far away.
            if limited_reach(peer.connection.remote_host):
                peer.connection.remote_host = ""
            accept(peer)

        self.load_certificate()
        host, port = parse_host_port(self._config.ws, DEFAULT_WS_PORT)
        server = await sockets.bind(host, port)
        self._bound = host, server.getsockname()[1]
        self._listener = self._upgrader.listener(accept_with_true_host)
        accepting = self._tasks.spawn(self._accept_all(server, self._listener))
        accepting.add_done_callback(lambda _: server.close())

    def addresses(self) -> list[WsAddress]:
        if self._bound is None:
            return []
        (host, port), config, key = self._bound, self._config, self._upgrader.identity.public_key
        if config.ws_external is not None:
            return [WsAddress(parse_url(config.ws_external), key)]
        external = config.external and parse_host_port(config.external, DEFAULT_PORT)[0]
        hosts = dialable_hosts(external if external and not is_every_interface(external) else host)
        return [WsAddress(WsUrl(self._server_tls is not None, one, port), key) for one in hosts]

    def load_certificate(self) -> None:
        """Read it, or read it again once it is renewed. If that fails, the old one stays."""
        config = self._config
        if config.ws is None or config.ws_certificate is None:
            return
        files = [
            self._home / Path(name).expanduser()
            for name in (config.ws_certificate, config.ws_key)
            if name
        ]
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # With no password at all, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(files[0], files[-1], password="")
        except OSError as error:
            is_unreadable = not isinstance(error, ssl.SSLError)
            cause = (
                error.strerror if is_unreadable else "that is no PEM certificate and its plain key"
            )
            raise NetworkError(
                f"cannot serve wss with {' and '.join(map(str, files))}: {cause};"
                " check ws_certificate and ws_key"
            ) from None
        self._server_tls = context

    async def close(self) -> None:
        await self._tasks.close()
        if self._listener is not None:
            await self._listener.close()

    @cached_property
    def _client_tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    async def _accept_all(self, server: socket, listener: Listener) -> None:
        """asyncio's own server would run any number of TLS handshakes, unseen by the listener."""
        loop, starting = asyncio.get_running_loop(), dict[asyncio.Task[None], str]()
        server.setblocking(False)
        while True:
            try:
                client, place = await loop.sock_accept(server)
            except OSError:
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            task = self._tasks.spawn(self._start(client, listener))
            starting[task] = place[0].removeprefix("::ffff:")
            task.add_done_callback(lambda done: starting.pop(done, None))
            await asyncio.sleep(0)  # It now owns the socket, and a flood lets others run.
            if len(starting) > self._upgrader.limits.max_handshakes:
                del starting[dropped := sockets.oldest_of_busiest(starting)]
                dropped.cancel()

    async def _start(self, client: socket, listener: Listener) -> None:
        from ebt_node.netproto.websocket import WebSocket

        seconds = self._upgrader.limits.handshake_seconds
        with suppress(OSError):  # It speaks no TLS, or has given up.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: WebSocket.server(listener.new_protocol()),
                client,
                ssl=self._server_tls,
                ssl_handshake_timeout=seconds if self._server_tls else None,
            )
