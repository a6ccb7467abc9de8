"""Refuses to sign while our own feed may be longer elsewhere, since that would fork it."""

import asyncio
from functools import partial

from ebt_node.errors import PublishRefusedError
from ebt_node.node.ledger import Ledger, now_ms
from ebt_node.node.waiting import log
from ebt_node.storage import holds, ids, messages
from ebt_node.storage.holds import Hold
from ebt_node.storage.writing import Appended

# How long a publish waits while a peer claims more of our feed. Anyone can make such a claim.
CLAIM_SECONDS = 5.0

_REFUSALS = {
    Hold.BEHIND: (
        "{} may be longer elsewhere, and signing now could fork it; sync with a peer that holds"
        " it first, or use --force if you are sure that nothing is missing"
    ),
    Hold.ELSEWHERE: (
        "another device has been signing {} with this key; stop that device and sync,"
        " then use --force once to go on here"
    ),
}


class Safeguard:
    def __init__(self, ledger: Ledger, held: dict[str, Hold]) -> None:
        self._ledger = ledger
        self._started_ms = now_ms()
        # While the main feed is held so are all logs, since it is what says which ones exist.
        self.held = held
        ledger.on_received.append(self._on_received)
        ledger.reactions.append(self._release_confirmed)

    def refusal(self, feed: str) -> str | None:
        for key in (self._ledger.own_id, feed):
            if key in self.held:
                name = ids.split_key(key)[1]
                what = "your feed" if name is None else f"your log {name!r}"
                return _REFUSALS[self.held[key]].format(what)
        return None

    async def clear(self, feed: str, *, force: bool) -> None:
        """Return once `feed` may be signed, or raise."""
        if force:
            self._release(self._ledger.own_id)
            self._release(feed)
            return
        await self._ledger.changed.within(CLAIM_SECONDS, lambda: not self._is_claimed(feed))
        if (refusal := self.refusal(feed)) is not None:
            raise PublishRefusedError(refusal)

    def place(self, feed: str, hold: Hold) -> None:
        if self.held.get(feed) not in (hold, Hold.ELSEWHERE):
            self.held[feed] = hold
            log.warning("publishing is held: %s", self.refusal(feed))
            self._save()

    def _is_claimed(self, feed: str) -> bool:
        sources = self._ledger.ebt.fetching.sources
        offers = (peer for key in (self._ledger.own_id, feed) for peer in sources.offers(key))
        return any(peer not in sources.suspects for peer in offers)

    def _on_received(self, appended: Appended) -> None:
        """Our own key signed this, and not here."""
        if ids.author_of(appended.feed) != self._ledger.own_id:
            return
        if appended.fork is not None:
            self.place(appended.feed, Hold.ELSEWHERE)
        elif appended.added:
            latest = messages.decode(appended.feed, appended.added[-1].body, 0)[-1]
            # What was signed before we started may be our own, from before a rollback.
            is_new = latest.timestamp > self._started_ms and appended.feed not in self.held
            self.place(appended.feed, Hold.ELSEWHERE if is_new else Hold.BEHIND)

    def _release_confirmed(self) -> None:
        ebt = self._ledger.ebt
        for feed in [feed for feed, hold in self.held.items() if hold is Hold.BEHIND]:
            claims = [link.clock.get(feed, 0) for link in ebt.links.values() if link.heard]
            if 0 < max(claims, default=0) <= ebt.holdings.head(feed).sequence:
                log.info("a peer has confirmed the head of %s, so it may be signed again", feed)
                self._release(feed)

    def _release(self, feed: str) -> None:
        hold = self.held.pop(feed, None)
        if hold is None:
            return
        if feed == self._ledger.own_id:
            for own_log in self._ledger.interests.logs.get(feed, ()):
                self.held.setdefault(own_log, Hold.BEHIND)
        self._save()

    def _save(self) -> None:
        saving = self._ledger.committer.submit(partial(holds.save, holds=dict(self.held)))
        saving.add_done_callback(asyncio.Future.exception)  # The same fault stops any publish.
