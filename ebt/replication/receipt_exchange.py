"""Decides which receipts cross each link. It does no I/O, and has no timer.

The rules that it keeps:
- A node that relays takes every receipt of the logs that it holds. Any other takes only those of
  its own logs. Nobody is sent a receipt of a log that it may not have, or one that it signed.
- A new receipt is pushed once it is on disk. All else is found by pulls, which remember nothing:
  the two ends compare one digest, then a digest for each bucket, then fingerprints.
- A receipt that comes before its ask is dropped. Whoever learns of an ask pulls that log.

After any call, the driver serves each peer of `take_woken` with `take_frames`. It verifies and
stores what `offered` returns, and reports that with `stored`, before it passes on the next frame.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import chain, islice

from ebt_node.errors import InvalidMessageError, ProtocolError
from ebt_node.netproto.ebt.native import MAX_ITEMS
from ebt_node.netproto.ebt.receipts import (
    MAX_RECEIPTS_A_FRAME,
    Buckets,
    Done,
    Frame,
    Have,
    Hello,
    Pull,
    Receipts,
    Scope,
    Settle,
    Settled,
)
from ebt_node.replication.link import DECLINED
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.state import EbtState
from ebt_node.storage.formats import receipts
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.keys import ids

RECEIPTS_A_BUCKET = 16
# Pulls that one side has begun and the other has not ended.
MAX_PULLS = 64


@dataclass(slots=True, eq=False)
class ReceiptLink:
    """One peer's side of the exchange."""

    peer: str
    # None until its hello has come.
    relays: bool | None = None
    # Our pulls that are yet to begin, and those that the peer is yet to end.
    due: dict[Scope, None] = field(default_factory=dict)
    pulling: set[Scope] = field(default_factory=set)
    # The peer's pulls whose end is yet to leave.
    answering: set[Scope] = field(default_factory=set)
    # In order, with one place for each receipt and each kind of frame, so that it has a bound.
    outbox: OrderedDict[object, Frame | Receipt] = field(default_factory=OrderedDict)
    # The number of our last `Settle`, and of the last that the peer has answered.
    settle: int = 0
    settled: int = 0

    @property
    def has_pulled_all(self) -> bool:
        return None not in self.due and None not in self.pulling


class ReceiptExchange:
    """Brings this node's book and each peer's to agree, on the receipts that both should hold."""

    def __init__(self, ebt: EbtState, book: ReceiptBook, *, relays: bool) -> None:
        self._ebt = ebt
        self._holdings = ebt.holdings
        self._own_id = ebt.holdings.own_id
        self._book = book
        self.relays = relays
        self.links: dict[str, ReceiptLink] = {}
        self._relay_links: dict[str, ReceiptLink] = {}
        self._woken: dict[str, None] = {}

    def signed_to(self, log: str) -> dict[str, int]:
        """How far each asked reader has signed for a log, of those whose receipts come here."""
        asked, is_all = self._book.logs.get(log, {}), self._wants(log)
        readers = asked if is_all else asked.keys() & {self._own_id}
        return {reader: receipt.last if (receipt := asked[reader]) else 0 for reader in readers}

    def unreceipted(self, log: str) -> int:
        """How many of the entries held still wait for one of those receipts."""
        if not (signed := self.signed_to(log)):
            return 0
        return self._holdings.head(log).messages_after(min(signed.values()))

    def unreceipted_in_all(self) -> int:
        return sum(map(self.unreceipted, self._book.logs))

    # What this node decides, and what its store reports.

    def set_relays(self, relays: bool) -> None:
        if relays != self.relays:
            self.relays = relays
            for link in self.links.values():
                self._queue(link, Hello(relays))
                self.pull(link)

    def stored(self, new: Iterable[Receipt], source: str | None = None) -> None:
        """These are on disk and in the book. `source` is the peer that sent them."""
        for receipt in new:
            for link in self._links_that_want(receipt.log):
                is_shared = link.peer != source and self._shares(link, receipt.log)
                if is_shared and self._may_go(receipt, link.peer):
                    self._queue(link, receipt)

    def on_news(self, log: str, readers: Iterable[str]) -> None:
        """We can take receipts that we could not before: by these readers, or carried by anyone."""
        if self._wants(log):
            signers = (self.links[reader] for reader in readers if reader in self.links)
            for link in chain(self._links_that_want(log), signers):
                if self._shares(link, log):
                    self.pull(link, log)

    def pull(self, link: ReceiptLink, scope: Scope = None) -> None:
        link.due[scope] = None
        self._begin_pulls(link)

    def ask_to_settle(self, link: ReceiptLink) -> int:
        """Returns the number that `link.settled` is to reach."""
        link.settle += 1
        self._queue(link, Settle(link.settle))
        return link.settle

    def say_settled(self, link: ReceiptLink, number: int) -> None:
        self._queue(link, Settled(number))

    # What the network reports.

    def connect(self, peer: str) -> ReceiptLink:
        """Call it once the peer's opening notes are heard, since they say which logs it shares."""
        self.disconnect(peer)
        link = self.links[peer] = ReceiptLink(peer)
        self._queue(link, Hello(self.relays))
        return link

    def disconnect(self, peer: str) -> None:
        for table in (self.links, self._relay_links, self._woken):
            table.pop(peer, None)

    def offered(self, frame: Receipts) -> list[Receipt]:
        """Those that are worth verifying and storing."""
        found = []
        for body in frame.bodies:
            with suppress(InvalidMessageError):
                found.append(receipts.parse(body))
        return [
            receipt
            for receipt in found
            if self._book.is_news(receipt)
            and self._wants(receipt.log)
            and self._may_go(receipt, self._own_id)
            and not self._holdings.is_shunned(receipt.reader)
        ]

    def on_control(
        self, link: ReceiptLink, frame: Hello | Pull | Buckets | Have | Done | Settled
    ) -> None:
        if link.relays is None and not isinstance(frame, Hello):
            raise ProtocolError("the peer spoke of receipts before its hello")
        match frame:
            case Hello():
                link.relays = frame.relays
                self._relay_links.pop(link.peer, None)
                if frame.relays:
                    self._relay_links[link.peer] = link
                self.pull(link)
            case Pull():
                self._on_pull(link, frame)
            case Buckets() if frame.scope in link.pulling:
                self._on_buckets(link, frame)
            case Have() if frame.scope in link.answering:
                self._on_have(link, frame)
            case Done():
                link.pulling.discard(frame.scope)
                self._begin_pulls(link)
            case Settled():
                link.settled = frame.number

    # What the driver pulls.

    def take_woken(self) -> list[str]:
        woken, self._woken = self._woken, {}
        return list(woken)

    def take_frames(self, link: ReceiptLink) -> list[Frame]:
        """The next of what waits, which is at most one full frame of receipts."""
        frames: list[Frame] = []
        bodies: list[bytes] = []
        for _ in range(min(len(link.outbox), MAX_RECEIPTS_A_FRAME)):
            _, item = link.outbox.popitem(last=False)
            if not isinstance(item, Receipt):
                frames.append(item)
                if isinstance(item, Done):
                    link.answering.discard(item.scope)
            elif self._shares(link, item.log):  # A block may have come while it waited.
                bodies.append(item.body)
        return [Receipts(bodies), *frames] if bodies else frames

    def _begin_pulls(self, link: ReceiptLink) -> None:
        room = 0 if link.relays is None else MAX_PULLS - len(link.pulling)
        for scope in list(islice((due for due in link.due if due not in link.pulling), room)):
            del link.due[scope]
            link.pulling.add(scope)
            held = self._in_common(link, scope, self._own_id)
            self._queue(link, Pull(scope, len(held), _digests(held, 1)[0]))

    def _on_pull(self, link: ReceiptLink, pull: Pull) -> None:
        link.answering.add(pull.scope)
        if len(link.answering) > MAX_PULLS:
            raise ProtocolError(f"the peer has over {MAX_PULLS} pulls of receipts open")
        held = self._in_common(link, pull.scope, link.peer)
        if not held or _digests(held, 1) == [pull.digest]:
            self._end_pull(link, pull.scope, ())
        elif len(held) == 1 or not pull.held:
            self._end_pull(link, pull.scope, held.values())
        else:
            size = min(1 + len(held) // RECEIPTS_A_BUCKET, MAX_ITEMS)
            self._queue(link, Buckets(pull.scope, _digests(held, size)))

    def _on_buckets(self, link: ReceiptLink, theirs: Buckets) -> None:
        held, size = self._in_common(link, theirs.scope, self._own_id), len(theirs.digests)
        ours = _digests(held, size)
        differing = {at for at in range(size) if ours[at] != theirs.digests[at]}
        # A fingerprint that is left out costs only a receipt that is sent in vain.
        fingerprints = [one for one in held if one % size in differing][:MAX_ITEMS]
        self._queue(link, Have(theirs.scope, size, sorted(differing), fingerprints))

    def _on_have(self, link: ReceiptLink, have: Have) -> None:
        differing, theirs = set(have.differing), set(have.fingerprints)
        held = self._in_common(link, have.scope, link.peer)
        lacking = (held[one] for one in held if one % have.size in differing and one not in theirs)
        self._end_pull(link, have.scope, lacking)

    def _end_pull(self, link: ReceiptLink, scope: Scope, lacking: Iterable[Receipt]) -> None:
        for receipt in lacking:
            self._queue(link, receipt)
        self._queue(link, Done(scope))

    def _in_common(self, link: ReceiptLink, scope: Scope, puller: str) -> dict[int, Receipt]:
        """By fingerprint: what we hold of the receipts that may go to the puller on this link."""
        relays = {self._own_id: self.relays, link.peer: link.relays}
        ends = [node for node in relays if not relays[node]]
        found = {}
        for log in self._logs_between(ends, puller) if scope is None else [scope]:
            # A pull of one log shows that both want it, whatever notes are still on their way.
            if self._shares(link, log, even_if_declined=scope is not None):
                for receipt in self._receipts_between(ends, log):
                    if self._may_go(receipt, puller):
                        found[_fingerprint(receipt)] = receipt
        return found

    def _logs_between(self, ends: list[str], puller: str) -> Collection[str]:
        """`ends` are those of the two that do not relay. Their share does not grow with a fleet."""
        book = self._book
        if puller in ends:
            return book.logs_of(puller)
        return [*book.logs_of(ends[0]), *book.logs_asked_of(ends[0])] if ends else book.logs

    def _receipts_between(self, ends: list[str], log: str) -> Iterator[Receipt]:
        match [node for node in ends if not log.startswith(node)]:
            case []:
                yield from filter(None, self._book.logs.get(log, {}).values())
            case [reader] if receipt := self._book.get(log, reader):
                yield receipt

    def _links_that_want(self, log: str) -> Iterator[ReceiptLink]:
        yield from self._relay_links.values()
        if (author := self.links.get(ids.author_of(log))) is not None and not author.relays:
            yield author

    def _wants(self, log: str) -> bool:
        return log.startswith(self._own_id) or (self.relays and log in self._holdings.wanted)

    def _shares(self, link: ReceiptLink, log: str, *, even_if_declined: bool = False) -> bool:
        feeds = self._ebt.links.get(link.peer)
        if feeds is None or not self._ebt.shares(feeds, log):
            return False
        is_declined = feeds.clock.get(log) == DECLINED or feeds.leaves_out(log)
        return even_if_declined or not is_declined

    def _may_go(self, receipt: Receipt, to: str) -> bool:
        reader, holdings = receipt.reader, self._holdings
        return reader != to and not (
            holdings.is_blocked(reader) or holdings.blocks(ids.author_of(receipt.log), reader)
        )

    def _queue(self, link: ReceiptLink, item: Frame | Receipt) -> None:
        if isinstance(item, Receipt):
            link.outbox[item.log, item.reader] = item
        else:
            key = type(item), getattr(item, "scope", None)
            link.outbox[key] = item
            # These two speak for all that was queued before them.
            if isinstance(item, Settle | Settled):
                link.outbox.move_to_end(key)
        self._woken[link.peer] = None


def _fingerprint(receipt: Receipt) -> int:
    return int.from_bytes(blake2b(receipt.body, digest_size=8).digest())


def _digests(fingerprints: Iterable[int], size: int) -> list[int]:
    digests = [0] * size
    for fingerprint in fingerprints:
        digests[fingerprint % size] ^= fingerprint
    return digests
