"""The feeds that their source alone offers. Nobody else could be asked, so they need no timers.

In a first sync that is every feed. Each costs one entry here, and each source has one timer, which
shows whether it has gone silent.
"""

from collections import OrderedDict
from collections.abc import Collection
from math import inf


class SoleOffers:
    """Keeps what each source alone offers, and when it must next deliver something."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # No peer has an empty entry.
        self.by_peer: dict[str, dict[str, None]] = {}
        # The soonest is first.
        self._deadlines: OrderedDict[str, float] = OrderedDict()

    def of(self, peer: str) -> Collection[str]:
        return self.by_peer.get(peer, ())

    def add(self, feed: str, peer: str, now: float) -> None:
        self.by_peer.setdefault(peer, {})[feed] = None
        self._deadlines.setdefault(peer, now + self._timeout)

    def remove(self, feed: str, peer: str) -> bool:
        """True if it was here."""
        feeds = self.by_peer.get(peer)
        if feeds is None or feed not in feeds:
            return False
        del feeds[feed]
        if not feeds:
            self.remove_peer(peer)
        return True

    def remove_peer(self, peer: str) -> None:
        self.by_peer.pop(peer, None)
        self._deadlines.pop(peer, None)

    def restart(self, peer: str, now: float) -> None:
        if peer in self.by_peer:
            self._deadlines[peer] = now + self._timeout
            self._deadlines.move_to_end(peer)

    def deadline_of(self, peer: str) -> float:
        return self._deadlines.get(peer, inf)

    def next_deadline(self) -> float:
        return next(iter(self._deadlines.values())) if self._deadlines else inf

    def overdue(self, now: float) -> list[str]:
        """The sources that have been silent for too long. Their timers stop."""
        peers = []
        while self.next_deadline() <= now:
            peers.append(self._deadlines.popitem(last=False)[0])
        return peers
