"""Receives whoever dials in with the node's own key: a script of the owner's, or a second device.

Each is taken for a script, which is in no table of peers, so it displaces nobody and counts for
nothing. One that begins to replicate, or that answers `whoami`, is handed to the manager as a peer.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

from ebt_node.muxrpc_api.methods import Methods
from ebt_node.netproto.ebt import classic
from ebt_node.netproto.ssb import blobs
from ebt_node.node.node import Node, divert_own_key, services_of
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Tasks, log

# How the names begin that only a replicating program calls.
REPLICATION = classic.METHOD, blobs.WANTS, "ebtNode."
# A single command has left by then, and is spared the question.
ASK_AFTER_SECONDS = 1.0

Handler = TypeVar("Handler")


class Scripts:
    """Make it before the node opens, so that no early script is taken for a peer."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._arrivals: asyncio.Queue[SsbPeer] = asyncio.Queue()
        divert_own_key(node, self._arrivals.put_nowait)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """The node must be open. Nothing is read from a script until now."""
        methods, tasks = Methods(self._node), Tasks()

        async def receive() -> None:
            while True:
                tasks.spawn(_Caller(self._node, await self._arrivals.get()).serve(methods))

        tasks.spawn(receive())
        try:
            yield
        finally:
            await tasks.close()
            await methods.close()


class _Caller:
    """One connection with our key, for as long as it is taken for a script's."""

    def __init__(self, node: Node, peer: SsbPeer) -> None:
        self._manager = services_of(node).manager
        self._limits = services_of(node).config.limits
        self._peer = peer
        self._is_device = False

    async def serve(self, methods: Methods) -> None:
        peer, connection = self._peer, self._peer.connection
        methods.offer_to(peer)
        # A script may start thousands of calls in one go, and each wanted blob keeps one open.
        connection.allow_calls(max(self._limits.max_calls, self._limits.max_streams))
        log.debug("our own key has connected from %s", connection.remote_host or "no host")
        asking = peer.tasks.spawn(self._keep_asking())
        connection.start(_Watched(peer.calls, self._notice), _Watched(peer.streams, self._notice))
        try:
            await connection.wait_closed()
        finally:
            asking.cancel()
            if not self._is_device:
                connection.close()
                await connection.wait_closed()

    async def _keep_asking(self) -> None:
        """ssb-client refuses every call, whereas a device without EBT may wait to be asked.

        To ask again keeps an idle script within the idle limit, and lets a dead link show itself.
        No answer is required, so a script that is busy or suspended stays.
        """
        interval = self._limits.idle_seconds / 4
        await asyncio.sleep(min(ASK_AFTER_SECONDS, interval))
        while not self._is_device:
            if await self._peer.call_quietly("whoami", interval) == {"id": self._peer.key}:
                self._hand_over()
            await asyncio.sleep(interval)

    def _notice(self, name: str) -> None:
        if name.startswith(REPLICATION):
            self._hand_over()

    def _hand_over(self) -> None:
        if not (self._is_device or self._peer.connection.closed):
            self._is_device = True
            self._manager.register(self._peer)


class _Watched(Mapping[str, Handler]):
    """Handlers that report each name before they look for it, so that it can still be added."""

    def __init__(self, handlers: Mapping[str, Handler], notice: Callable[[str], None]) -> None:
        self._handlers = handlers
        self._notice = notice

    def __getitem__(self, name: str) -> Handler:
        self._notice(name)
        return self._handlers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._handlers)

    def __len__(self) -> int:
        return len(self._handlers)
