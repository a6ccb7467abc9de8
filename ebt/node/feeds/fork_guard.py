"""Refuses to sign while our own feed may be longer elsewhere, since that would fork it."""

import asyncio
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ebt_node.errors import PublishRefusedError
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.feeds.witnesses import Witnesses
from ebt_node.node.waiting import log
from ebt_node.storage.db import publish_locks, watermark
from ebt_node.storage.db.publish_locks import Held, Hold
from ebt_node.storage.db.writing import Appended
from ebt_node.storage.keys import ids

# How long a publish waits while a peer claims more of our feed. Anyone can make such a claim.
CLAIM_SECONDS = 5.0
MAX_ECHOES = 1_000
MAX_PEERS_NAMED = 8

_REFUSALS = {
    Hold.BEHIND: (
        "{what} may be longer elsewhere, and signing now could fork it; sync with a peer that"
        " holds it first, or use --force if you are sure that nothing is missing"
    ),
    Hold.ELSEWHERE: (
        "another device has been signing {what} with this key; stop that device and sync,"
        " then use --force once to go on here"
    ),
    Hold.FORKED: (
        "{what} has forked: this key has signed another history too; see `ebt-node forks`,"
        " stop the other device, then use --force once to go on with the branch held here"
    ),
}
_SHORT = (
    "{what} reaches sequence {known} elsewhere and {head} here, and signing now would fork it;"
    " sync with a peer that holds the rest, or use --force if you are sure that none does"
)
_UNHEARD = (
    "{what} may be longer at {peers}, and signing now could fork it; sync with a peer that holds"
    " it and with each one named here, or use --force if you are sure that nothing is missing"
)


class Safeguard:
    def __init__(
        self, ledger: Ledger, held: dict[str, Held], witnesses: Witnesses, mark: Path | None
    ) -> None:
        """`mark` is the watermark's file, if this node writes one."""
        self._ledger = ledger
        self._own_id = ledger.own_id
        self._mark = mark
        self._witnesses = witnesses
        # The own feeds that have been signed here since the node started.
        self._signed: set[str] = set()
        self._repairs = 0
        self.held = held
        # How long each own feed has been at most, while this node has run.
        self._reached = {
            feed: head.sequence
            for feed, head in ledger.ebt.holdings.heads.items()
            if ids.author_of(feed) == self._own_id
        }
        # What the watermark says: the sum of the own heads, kept up one feed at a time.
        self._marked: dict[str, int] = {}
        self._marked_in_all = 0
        self._save_queued = self._save_failed = False
        self.write_mark(self._reached)
        ledger.on_received.append(self._on_received)
        ledger.on_stored.append(self._on_stored)
        ledger.reactions += [self._hold_for_claims_out_of_reach, self._release_confirmed]

    def refusal(self, feed: str) -> str | None:
        for key in self._guards_of(feed):
            if (held := self.held.get(key)) is not None:
                name, head = ids.split_key(key)[1], self._head(key)
                known = max([held.floor, *self._claims(key).values()])
                unheard, text = self._unheard(held), _REFUSALS[held.kind]
                if held.kind is Hold.BEHIND:
                    text = _SHORT if known > head else _UNHEARD if unheard else text
                what = "your feed" if name is None else f"your log {name!r}"
                return text.format(what=what, known=known, head=head, peers=_listed(unheard))
        return None

    async def clear(self, feed: str, *, force: bool) -> dict[str, Hold]:
        """Return once `feed` may be signed, or raise. The caller must then queue it at once.

        Returns the holds that `force` overrides, to pass to `signed` if that succeeds.
        """
        changed = self._ledger.changed
        if not force:
            await changed.within(CLAIM_SECONDS, lambda: not self._is_claimed(feed))
        await changed.until(lambda: not self._repairs)
        if not force and (refusal := self.refusal(feed)) is not None:
            raise PublishRefusedError(refusal)
        return {key: self.held[key].kind for key in self._guards_of(feed) if key in self.held}

    def signed(self, feed: str, overridden: dict[str, Hold]) -> None:
        self._signed.add(feed)
        for key, kind in overridden.items():
            if key in self.held and self.held[key].kind is kind:
                self._set(key, None)

    def level_with(self, peer: str) -> None:
        """A sync has ended, so a peer that said nothing of an own feed has none of it."""
        for feed, held in list(self.held.items()):
            if peer in self._unheard(held) and peer not in self._claims(feed):
                self._set(feed, held._replace(heard=(*held.heard, peer)))
        self._release_confirmed()

    def place(self, feed: str, kind: Hold, floor: int = 0) -> None:
        before = self.held.get(feed)
        held = before or Held(kind)
        if held.kind is Hold.BEHIND or kind is Hold.FORKED:
            held = held._replace(kind=kind)
        if floor > held.floor:  # Whoever confirmed it has been proved wrong.
            held = held._replace(floor=floor, confirmed=False)
        self._set(feed, held)
        if before is None or before.kind is not held.kind:
            log.warning("publishing is held: %s", self.refusal(feed))

    def found_behind(self, feed: str, kind: Hold, floor: int) -> None:
        """The key has signed more than we had. If that is so of the main feed, it may be of all."""
        all_behind = feed == self._own_id and feed not in self.held
        self.place(feed, kind, floor)
        for own_log in self._ledger.interests.logs.get(feed, ()) if all_behind else ():
            if self._head(own_log):
                self.place(own_log, Hold.BEHIND)

    @contextmanager
    def repairing(self) -> Iterator[None]:
        """Nothing is signed meanwhile, since it could land on a head that has just been cut."""
        self._repairs += 1
        try:
            yield
        finally:
            self._repairs -= 1
            self._ledger.changed.notify()

    def write_mark(self, changed: Iterable[str]) -> None:
        for feed in changed:
            self._marked_in_all += self._head(feed) - self._marked.get(feed, 0)
            self._marked[feed] = self._head(feed)
        if self._mark is not None:
            watermark.write(self._mark, self._own_id, self._head(self._own_id), self._marked_in_all)

    def _guards_of(self, feed: str) -> list[str]:
        """The feeds whose holds stop `feed`. A log's first block signs the main feed too."""
        main = self.held.get(self._own_id)
        if self._head(feed) and (main is None or main.kind is Hold.BEHIND):
            return [feed]
        return [self._own_id, feed]

    def _head(self, feed: str) -> int:
        return self._ledger.ebt.holdings.head(feed).sequence

    def _claims(self, feed: str) -> dict[str, int]:
        links = self._ledger.ebt.links.items()
        return {peer: link.clock[feed] for peer, link in links if link.heard and feed in link.clock}

    def _is_claimed(self, feed: str) -> bool:
        sources = self._ledger.ebt.fetching.sources
        offers = (peer for key in (self._own_id, feed) for peer in sources.offers(key))
        return any(peer not in sources.suspects for peer in offers)

    def _on_stored(self, appended: Appended) -> None:
        if self._save_failed:
            self._queue_save()
        if appended.feed.startswith(self._own_id):
            feed = appended.feed
            self._reached[feed] = max(appended.head.sequence, self._reached.get(feed, 0))
            self.write_mark([feed])
            if feed == self._own_id:
                self._witnesses.add_pubs(appended.added)

    def _on_received(self, appended: Appended) -> None:
        """Our own key signed this, and not here."""
        feed = appended.feed
        if not feed.startswith(self._own_id):
            return
        # Anyone can replay a fork that the owner has already been told of.
        if appended.fork is not None and feed not in self._ledger.splits:
            self.place(feed, Hold.FORKED)
        if not appended.added:
            return
        # A peer that has begun to deliver is believed about the rest, even if it then leaves.
        source = self._ledger.ebt.fetching.sources.of(feed)
        floor = self._claims(feed).get(source or "", 0)
        self.found_behind(
            feed, Hold.ELSEWHERE if self._is_new(appended, source) else Hold.BEHIND, floor
        )
        for own_log in appended.said.logs:
            if not self._head(own_log):
                self.place(own_log, Hold.BEHIND)

    def _is_new(self, appended: Appended, source: str | None) -> bool:
        """Whether another device has signed this while we ran, and not we before a loss.

        The order of events shows that, where timestamps would depend on two clocks: it follows
        what was signed here, or its source lacked it when we first spoke.
        """
        feed, last = appended.feed, appended.head.sequence
        if feed in self.held or last <= self._reached.get(feed, 0):
            return False
        link = self._ledger.ebt.links.get(source or "")
        return feed in self._signed or (
            link is not None and link.first_claims.get(feed, last) < last
        )

    def _unheard(self, held: Held) -> list[str]:
        blocks = self._ledger.ebt.holdings.blocks
        awaited = (peer for peer in self._witnesses.everyone if peer not in held.heard)
        return [peer for peer in awaited if not blocks(self._own_id, peer)]

    def _hold_for_claims_out_of_reach(self) -> None:
        """No delivery will prove such a claim, so it counts if the owner chose that peer."""
        claims, witnesses = self._ledger.ebt.out_of_reach, self._witnesses
        while claims:
            (peer, feed), claim = claims.popitem()
            is_chosen = peer in witnesses.visited or peer in witnesses.everyone
            if is_chosen and feed not in self._ledger.splits:  # A fork has a hold of its own.
                self.found_behind(feed, Hold.BEHIND, claim)

    def _release_confirmed(self) -> None:
        for feed, held in list(self.held.items()):
            # With no peer there is no news, and only the loss of a witness can end a hold.
            if held.kind is not Hold.BEHIND or not (held.confirmed or self._ledger.ebt.links):
                continue
            held = self._with_news(feed, held)
            longest = max([held.floor, *self._claims(feed).values()])
            if held.confirmed and self._head(feed) >= longest and not self._unheard(held):
                log.info("peers have confirmed the head of %s, so it may be signed again", feed)
                self._set(feed, None)
            else:
                self._set(feed, held)

    def _with_news(self, feed: str, held: Held) -> Held:
        """The hold, with what the connected peers say of the feed."""
        ebt, head, claims = self._ledger.ebt, self._head(feed), self._claims(feed)
        empty = [peer for peer, claim in claims.items() if claim == 0]
        echoes = {peer: None for peer in (*held.echoes, *empty) if claims.get(peer, 0) <= head}
        unsure = ebt.ask_again(feed)
        level = {peer for peer, claim in claims.items() if claim <= head} - unsure
        confirms = head >= held.floor and any(claims[peer] > 0 for peer in level - echoes.keys())
        if ids.is_log(feed):  # A classic peer carries none.
            level |= {peer for peer, link in ebt.links.items() if link.heard and not link.native}
        level = level.difference(held.heard)
        return held._replace(
            echoes=tuple(echoes)[:MAX_ECHOES],
            confirmed=held.confirmed or confirms,
            heard=(*held.heard, *(peer for peer in self._witnesses.everyone if peer in level)),
        )

    def _set(self, feed: str, held: Held | None) -> None:
        if self.held.get(feed) == held:
            return
        if held is None:
            del self.held[feed]
        else:
            self.held[feed] = held
        self._queue_save()

    def _queue_save(self) -> None:
        """One save does for all the changes made before it runs."""
        if not self._save_queued:
            self._save_queued, self._save_failed = True, False
            self._ledger.committer.submit(self._save).add_done_callback(self._note_failure)

    def _save(self, db: sqlite3.Connection) -> None:
        self._save_queued = False  # On SQLite's thread, so this must come before the copy.
        publish_locks.save(db, self.held.copy())

    def _note_failure(self, saving: asyncio.Future[None]) -> None:
        if saving.exception() is not None:
            self._save_queued, self._save_failed = False, True


def _listed(peers: list[str]) -> str:
    more = len(peers) - MAX_PEERS_NAMED
    return ", ".join(peers[:MAX_PEERS_NAMED]) + (f" and {more:,} more" if more > 0 else "")
