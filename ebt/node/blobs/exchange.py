"""What we and one peer tell each other about blobs.

Each side reads a stream that the other serves, of wants and of the sizes of blobs held. We open
ours only when there is a reason, so two nodes that want nothing say nothing.

An ebt-node opens it with a fingerprint of its blobs. It is not sent our standing wants but asked
with `blobs.has`, and not even that while its blobs and our wants are as they were last time.
"""

import asyncio
import contextlib
from collections.abc import Callable, Container
from itertools import compress, islice
from typing import Any

from ebt_node.errors import EbtError, NetworkError, RemoteError, StorageError
from ebt_node.netproto.ssb import blobs
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.blobs.fetching import Downloads, Fetcher, ask
from ebt_node.node.blobs.serving import BlobServer
from ebt_node.node.blobs.survey import Surveyor
from ebt_node.node.blobs.wants import ATTACHED_WANT, OWN_WANT, Wants
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Signal
from ebt_node.storage.blobs.blob_store import BlobStore

MAX_IDS_A_CALL = 10_000
MAX_UNSENT = 50_000
# Of a peer's wants that we cannot meet: those that we remember, and those that we pass on.
MAX_REMEMBERED = 2_000
MAX_RELAYED = 1_000
# How long a sync waits for a peer that has gone quiet about blobs.
PATIENCE_SECONDS = 3.0


class Exchange:
    """Trades wants and offers of blobs with one peer."""

    def __init__(
        self,
        peer: SsbPeer,
        blob_store: BlobStore,
        wants: Wants,
        downloads: Downloads,
        fetched_feeds: Container[str],
        new_surveyor: Callable[[SsbPeer, Fetcher], Surveyor],
        *,
        relays_wants: bool,
    ) -> None:
        self._peer = peer
        self._blob_store = blob_store
        self._wants = wants
        self._fetched_feeds = fetched_feeds
        self._relays_wants = relays_wants
        self._changed = Signal()
        self._fetcher = Fetcher(peer, blob_store, wants, downloads, self._tell_size, self._is_known)
        self._surveyor = new_surveyor(peer, self._fetcher)
        self._fetched_when_asked = 0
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
        # With each, whether the peer wants it for itself.
        self._owed: dict[bytes, bool] = {}

        server = BlobServer(peer, blob_store)
        peer.calls |= {blobs.HAS: self._answer_has, blobs.SIZE: server.size}
        peer.calls[blobs.SETTLE] = self._answer_settle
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
            known, is_own = self._unmet if self._is_ebt_node else (), self._wants.is_own
            self._queue(
                {key: want for key, want in wants.items() if key not in known or is_own(key)}
            )

    def ask_again(self) -> None:
        """A peer remembers only so many unmet wants, so one that is supplying us is reminded."""
        if self._fetcher.fetched > self._fetched_when_asked:
            self._fetched_when_asked = self._fetcher.fetched
            self._peer.tasks.spawn(self._surveyor.ask(self._its_fingerprint))

    def tell_held(self, digest: bytes) -> None:
        if digest in self._relayed:
            self._relayed.remove(digest)
            self._wants.release([digest])
        if digest in self._unmet:
            del self._unmet[digest]
            self._tell_size(digest)

    async def settle(self) -> None:
        """Wait until each side has the blobs that it wants and the other holds, or raise."""
        await self._wants.update()
        await self._blob_store.load()
        if self._wants or self._blob_store.bytes:
            self._listen()
        if (listening := self._listening) is None:
            return
        await self._while_peer_works(lambda: self._heard or listening.done())
        if self._is_ebt_node:
            await self._changed.until(lambda: self._heard or listening.done())
        if not self._heard:
            if self._peer.connection.closed:
                raise cut_short(self._peer)
            return  # Not every peer has blobs.
        its_outcome = await self._ask_to_settle()
        if failure := await self._collect(barrier=self._is_ebt_node and its_outcome is None):
            digest, error = failure
            kind = StorageError if isinstance(error, StorageError) else NetworkError
            raise kind(f"the blob {blobs.blob_id(digest)} was not fetched: {error}")
        if its_outcome is None:
            await self._see_owed_taken(listening)
        elif (missed := blobs.digest_of(its_outcome.get("missed"))) is not None:
            full = its_outcome.get("full") is True
            raise _not_taken(missed, "it has no room for it" if full else "its download failed")

    async def _ask_to_settle(self) -> dict[str, Any] | None:
        """How the peer's own fetching went. None if it cannot say."""
        if not self._is_ebt_node:
            return None
        try:
            outcome = await self._peer.connection.call(blobs.SETTLE, self._greeting())
        except NetworkError:
            return None
        self._note_fingerprint(outcome)
        return outcome if isinstance(outcome, dict) else None

    async def _answer_settle(self, arguments: list[Any]) -> dict[str, Any]:
        """Fetch what the peer offers, and say how that went, naming none of our files."""
        self._note_fingerprint(arguments[0] if arguments else None)
        await self._blob_store.load()
        await self._wants.update()
        if (failure := await self._collect(barrier=False)) is None:
            return self._greeting()
        digest, error = failure
        missed = {"missed": blobs.blob_id(digest), "full": isinstance(error, StorageError)}
        return self._greeting() | missed

    async def _collect(self, *, barrier: bool) -> tuple[bytes, EbtError] | None:
        """Fetch all that we want and the peer holds. Returns a blob that did not come, and why."""
        self._fetcher.retry()
        rounds = 0
        while True:
            draws, fetched = self._wants.draws, self._fetcher.fetched
            survey = await self._surveyor.ask(self._its_fingerprint, barrier=barrier)
            await self._surveyor.finish(survey)
            # What has come makes room for the attachments that had to wait.
            self._wants.attached.make_due()
            await self._wants.update()
            if self._wants.draws == draws or (rounds and self._fetcher.fetched == fetched):
                break
            rounds += 1
        failure = self._fetcher.failure()
        if failure is None and survey.error is not None:
            if self._peer.connection.closed:
                raise cut_short(self._peer)
            if self._is_ebt_node:  # Any other peer has heard our wants, and made its offers.
                raise survey.error
        return failure

    async def _see_owed_taken(self, listening: asyncio.Task[None]) -> None:
        """For a peer that tells only of the blobs that it has stored, and not always of those."""
        await self._while_peer_works(lambda: not self._owed or listening.done())
        for digest, is_its_own in list(self._owed.items()):
            if is_its_own and 0 < self._blob_store.sizes.get(digest, 0) <= blobs.MAX_COMMON_BYTES:
                if self._peer.connection.closed:
                    raise _not_taken(digest, "the connection was lost on the way")
                if not await self._has_taken(digest):
                    raise _not_taken(digest, "it may have no room for it")
            self._owed.pop(digest, None)

    async def _has_taken(self, digest: bytes) -> bool:
        """Whether the peer has stored a blob that we sent, given a moment to do so."""
        if await ask(self._peer, blobs.HAS, blobs.blob_id(digest)) is True:
            return True
        return await self._changed.within(PATIENCE_SECONDS, lambda: digest not in self._owed)

    def _greeting(self) -> dict[str, Any]:
        return {"holds": self._blob_store.fingerprint()}

    def _note_fingerprint(self, greeting: object) -> None:
        match greeting:
            case {"holds": str(fingerprint)} if fingerprint.isascii():
                self._its_fingerprint = fingerprint

    def _listen(self) -> None:
        if self._listening is None:
            self._listening = self._peer.tasks.spawn(self._read_wants())
            self._listening.add_done_callback(lambda _: self._changed.notify())

    async def _read_wants(self) -> None:
        await self._blob_store.load()
        stream = self._peer.connection.open(blobs.WANTS, self._greeting(), kind="source")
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
                self._owed.pop(digest, None)
                self._unmet.pop(digest, None)
                self._fetcher.offer(digest, number)
            elif self._on_want(digest, number):
                self._owed[digest] = number == OWN_WANT
                self._tell_size(digest)

    def _on_want(self, digest: bytes, number: int) -> bool:
        """True if we hold the blob."""
        if digest in self._blob_store.sizes:
            return True
        self._unmet[digest] = None
        if len(self._unmet) > MAX_REMEMBERED:
            del self._unmet[next(iter(self._unmet))]
        if self._may_relay(digest, number) and self._wants.relay(digest, number - 1):
            self._relayed.add(digest)
        return False

    def _may_relay(self, digest: bytes, number: int) -> bool:
        """Whether to pass a want on. Not for a stranger, who could fill our disk that way."""
        return (
            self._relays_wants
            and number > blobs.FARTHEST_WANT
            and digest not in self._relayed
            and len(self._relayed) < MAX_RELAYED
            and self._is_known()
        )

    def _is_known(self) -> bool:
        return self._peer.id in self._fetched_feeds

    async def _answer_has(self, arguments: list[Any]) -> bool | list[bool]:
        """As in JavaScript, to ask is also to want."""
        asked = arguments[0] if arguments else None
        if isinstance(asked, list) and len(asked) > MAX_IDS_A_CALL:
            raise RemoteError(f"ask for at most {MAX_IDS_A_CALL} blobs at once")
        digests = list(map(blobs.decode_id, asked if isinstance(asked, list) else [asked]))
        await self._blob_store.load()
        # The answer follows all our wants so far, which tells a syncing peer that it has them.
        await self._wants.update()
        await self._changed.within(PATIENCE_SECONDS, lambda: not (self._unsent and self._serving))
        number = ATTACHED_WANT if arguments[1:] == [blobs.NOT_TO_PASS_ON] else OWN_WANT
        held = [self._on_want(digest, number) for digest in digests]
        if self._is_ebt_node:
            self._owed |= dict.fromkeys(compress(digests, held), True)
        return held if isinstance(asked, list) else held[0]

    async def _serve_wants(self, stream: Stream, arguments: list[Any]) -> None:
        self._note_fingerprint(arguments[0] if arguments else None)
        self._listen()
        await self._blob_store.load()  # So that our own call, with its fingerprint, goes out first.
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
            self._queue({digest: self._wants.number(digest) for digest in self._wants.own()})

    async def _send_unsent(self, stream: Stream) -> None:
        first = list(islice(self._unsent, blobs.IDS_A_PACKET))
        items = {key: self._unsent.pop(key) for key in first}
        stream.send_json(blobs.encode_wants(items))
        self._changed.notify()
        await stream.drain()

    async def _survey_then_greet(self, stream: Stream) -> None:
        survey = await self._surveyor.ask(self._its_fingerprint)
        stream.send_json({})
        await self._surveyor.finish(survey)

    async def _while_peer_works(self, ready: Callable[[], object]) -> None:
        steps = None
        while steps != self._peer.progress_count:
            steps = self._peer.progress_count
            if await self._changed.within(PATIENCE_SECONDS, ready):
                return

    def _tell_size(self, digest: bytes) -> None:
        if size := self._blob_store.sizes.get(digest):
            self._queue({digest: size})

    def _queue(self, items: dict[bytes, int]) -> None:
        self._unsent |= islice(items.items(), max(0, MAX_UNSENT - len(self._unsent)))
        self._changed.notify()


def cut_short(peer: SsbPeer) -> NetworkError:
    cause = peer.connection.error or "it hung up"
    return NetworkError(f"the sync with {peer.id} ended before its blobs had crossed: {cause}")


def _not_taken(digest: bytes, cause: str) -> NetworkError:
    name = blobs.blob_id(digest)
    return NetworkError(f"the peer wants the blob {name} and did not get it: {cause}; sync again")
