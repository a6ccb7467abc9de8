"""What we and one peer tell each other about blobs.

Each side reads a stream that the other serves, of wants and of the sizes of blobs held. We open
ours only when there is a reason, so two nodes that want nothing say nothing.

An ebt-node opens it with a fingerprint of its blobs. It is not sent our standing wants but asked
with `blobs.has`, and not even that while its blobs and our wants are as they were last time.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from ebt_node.errors import NetworkError, RemoteError
from ebt_node.netproto.ssb import blobs
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.network.peer import Peer
from ebt_node.node.pub.blobs.fetching import STALL_SECONDS, Downloads, Fetcher
from ebt_node.node.pub.blobs.serving import BlobServer
from ebt_node.node.pub.blobs.shelf import Shelf
from ebt_node.node.pub.blobs.wants import Wants
from ebt_node.node.waiting import Signal
from ebt_node.storage.blobs import last_survey, record_survey

IDS_A_PACKET = 1_000
MAX_IDS_A_CALL = 10_000
MAX_UNSENT = 50_000
# Of a peer's wants that we cannot meet: those that we remember, and those that we pass on.
MAX_REMEMBERED = 2_000
MAX_RELAYED = 1_000
# How long a sync waits for a peer that has gone quiet about blobs.
PATIENCE_SECONDS = 3.0


class Exchange:
    def __init__(
        self, peer: Peer, ledger: Ledger, shelf: Shelf, wants: Wants, downloads: Downloads
    ) -> None:
        self._peer = peer
        self._ledger = ledger
        self._shelf = shelf
        self._wants = wants
        self._changed = Signal()
        self._downloads = downloads
        self._fetcher = Fetcher(peer, shelf, wants, downloads, self._tell_size, self._is_known)
        # The stream that we serve, and what waits to go out on it.
        self._serving: Stream | None = None
        self._unsent: dict[bytes, int] = {}
        self._its_fingerprint: str | None = None
        # The stream that the peer serves.
        self._listening: asyncio.Task[None] | None = None
        self._heard = False
        # What it wants: that we lack (oldest first), that we want for it, and that we hold.
        self._unmet: dict[bytes, None] = {}
        self._relayed: set[bytes] = set()
        self._owed: set[bytes] = set()

        server = BlobServer(peer, shelf)
        peer.calls |= {blobs.HAS: self._answer_has, blobs.SIZE: server.size}
        peer.streams |= {blobs.GET: server.send, blobs.GET_SLICE: server.send}
        peer.streams[blobs.WANTS] = self._serve_wants

    @property
    def _is_ebt_node(self) -> bool:
        return self._its_fingerprint is not None

    def leave(self) -> None:
        self._wants.release(self._relayed)

    def tell_wants(self, wants: dict[bytes, int]) -> None:
        self._listen()
        if self._serving is not None:
            # A JavaScript peer hands us a blob by pretending to want it, so it is told its own.
            known = self._unmet if self._is_ebt_node else ()
            self._queue({key: number for key, number in wants.items() if key not in known})

    def tell_held(self, digest: bytes) -> None:
        if digest in self._relayed:
            self._relayed.remove(digest)
            self._wants.release([digest])
        if digest in self._unmet:
            del self._unmet[digest]
            self._tell_size(digest)

    async def settle(self) -> None:
        """Wait until each side has the blobs that it wants and the other holds."""
        await self._wants.update()
        if self._peer.sent:
            await self._shelf.load()
        if self._wants or (self._peer.sent and self._shelf.bytes):
            self._listen()
        if (listening := self._listening) is None:
            return
        await self._while_peer_works(lambda: self._heard or listening.done())
        if self._heard:
            await self._finish_survey(await self._survey(barrier=self._is_ebt_node))
            await self._while_peer_works(lambda: not self._owed or listening.done())

    def _listen(self) -> None:
        if self._listening is None:
            self._listening = self._peer.tasks.spawn(self._read_wants())
            self._listening.add_done_callback(lambda _: self._changed.notify())

    async def _read_wants(self) -> None:
        await self._shelf.load()
        greeting = {"holds": self._shelf.fingerprint()}
        stream = self._peer.connection.open(blobs.WANTS, greeting, kind="source")
        try:
            with contextlib.suppress(NetworkError):  # Not every peer has blobs.
                while packets := await stream.receive():
                    for packet in packets:
                        self._on_items(blobs.decode_wants(packet.json()))
                    self._heard = True
                    self._changed.notify()
        finally:
            stream.end()

    def _on_items(self, items: dict[bytes, int]) -> None:
        for digest, number in items.items():
            if number > 0:
                self._owed.discard(digest)
                self._unmet.pop(digest, None)
                self._fetcher.offer(digest, number)
            elif self._on_want(digest, number):
                self._tell_size(digest)

    def _on_want(self, digest: bytes, number: int) -> bool:
        """True if we hold the blob."""
        if digest in self._shelf.sizes:
            self._owed.add(digest)
            return True
        self._unmet[digest] = None
        if len(self._unmet) > MAX_REMEMBERED:
            del self._unmet[next(iter(self._unmet))]
        if self._may_relay(digest, number) and self._wants.relay(digest, number - 1):
            self._relayed.add(digest)
        return False

    def _may_relay(self, digest: bytes, number: int) -> bool:
        """Never for a stranger, who could fill our disk by wanting its own files."""
        return (
            self._shelf.settings.relay_wants
            and number > blobs.FARTHEST_WANT
            and digest not in self._relayed
            and len(self._relayed) < MAX_RELAYED
            and self._is_known()
        )

    def _is_known(self) -> bool:
        return self._peer.id in self._ledger.ebt.holdings.wanted

    async def _answer_has(self, arguments: list[Any]) -> bool | list[bool]:
        """As in JavaScript, to ask is also to want."""
        asked = arguments[0] if arguments else None
        if isinstance(asked, list) and len(asked) > MAX_IDS_A_CALL:
            raise RemoteError(f"ask for at most {MAX_IDS_A_CALL} blobs at once")
        digests = list(map(blobs.decode_id, asked if isinstance(asked, list) else [asked]))
        await self._shelf.load()
        # The answer follows all our wants so far, which tells a syncing peer that it has them.
        await self._wants.update()
        await self._changed.within(PATIENCE_SECONDS, lambda: not (self._unsent and self._serving))
        held = [self._on_want(digest, -1) for digest in digests]
        return held if isinstance(asked, list) else held[0]

    async def _serve_wants(self, stream: Stream, arguments: list[Any]) -> None:
        match arguments:
            case [{"holds": str(fingerprint)}] if fingerprint.isascii():
                self._its_fingerprint = fingerprint
        self._listen()
        await self._shelf.load()  # So that our own call, with its fingerprint, goes out first.
        await self._wants.update()
        if self._serving is not None:
            self._serving.end()
        self._serving = stream
        ending = asyncio.create_task(stream.wait_ended())
        ending.add_done_callback(lambda _: self._changed.notify())
        try:
            self._queue(self._wants.relayed)
            if not self._is_ebt_node:
                self.repeat_wants()
                await self._send_unsent(stream)
            else:
                greeting = self._peer.tasks.spawn(self._survey_then_greet(stream))
                ending.add_done_callback(lambda _: greeting.cancel())
            while True:
                await self._changed.until(lambda: self._unsent or stream.ended)
                if stream.ended:
                    return
                await self._send_unsent(stream)
        finally:
            ending.cancel()
            if self._serving is stream:
                self._serving = None

    def repeat_wants(self) -> None:
        if self._serving is not None:
            self._queue(dict.fromkeys(self._wants.own(), -1))

    async def _send_unsent(self, stream: Stream) -> None:
        items = {key: self._unsent.pop(key) for key in list(islice(self._unsent, IDS_A_PACKET))}
        stream.send_json(blobs.encode_wants(items))
        self._changed.notify()
        await stream.drain()

    async def _survey_then_greet(self, stream: Stream) -> None:
        surveyed = await self._survey(barrier=False)
        stream.send_json({})
        await self._finish_survey(surveyed)

    async def _survey(self, *, barrier: bool) -> set[bytes]:
        """Ask which of our wants the peer holds, and return those that it has answered for.

        With `barrier` there is one call even with nothing to ask, which JavaScript never answers.
        """
        wanted = self._wants.own()
        if wanted and await self._ledger.store.read(last_survey, self._peer.id) == self._state():
            wanted = []
        try:
            for at in range(0, max(len(wanted), barrier), IDS_A_PACKET):
                await self._ask(wanted[at : at + IDS_A_PACKET])
        except (NetworkError, TimeoutError):
            return set()
        return set(wanted)

    async def _ask(self, digests: list[bytes]) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            held = await self._peer.connection.call(blobs.HAS, list(map(blobs.blob_id, digests)))
        self._peer.steps += 1
        for digest, has in zip(digests, held if isinstance(held, list) else (), strict=False):
            if has is True:
                self._fetcher.offer(digest)

    async def _finish_survey(self, surveyed: set[bytes]) -> None:
        await self._downloads.changed.until(lambda: self._fetcher.idle)
        is_whole = surveyed and not self._fetcher.missed and surveyed >= set(self._wants.own())
        if is_whole and self._is_ebt_node:
            record = partial(record_survey, peer=self._peer.id, state=self._state())
            await self._ledger.committer.submit(record)

    def _state(self) -> bytes:
        its = (self._its_fingerprint or "").encode()
        return hashlib.sha256(self._wants.fingerprint() + its).digest()

    async def _while_peer_works(self, ready: Callable[[], object]) -> None:
        steps = None
        while steps != self._peer.steps:
            steps = self._peer.steps
            if await self._changed.within(PATIENCE_SECONDS, ready):
                return

    def _tell_size(self, digest: bytes) -> None:
        if size := self._shelf.sizes.get(digest):
            self._queue({digest: size})

    def _queue(self, items: dict[bytes, int]) -> None:
        self._unsent |= islice(items.items(), max(0, MAX_UNSENT - len(self._unsent)))
        self._changed.notify()
