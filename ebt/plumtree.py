"""The one eager/lazy engine, shared by EBT, gossipsub and episub.

For each key (a feed or a topic) a link is *eager* and carries payloads, or *lazy* and carries
announcements. An item that was announced and has not arrived is *missing*. When its deadline
passes, the engine picks the announcer to ask, and goes on to the next until the item arrives.

The protocols are policies over this state: they turn frames into calls, and answers into frames.
Sets are dicts, so that every choice depends on the order of events alone.
"""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count, islice
from operator import countOf
from random import Random
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Peer = TypeVar("Peer", bound=Hashable)
Item = TypeVar("Item", bound=Hashable)

# The eager links of a key. One alone is in a tuple, which takes a quarter of the room of a dict.
_Eager = dict[Peer, None] | tuple[Peer]


@dataclass(slots=True)
class Missing(Generic[Peer]):
    """An item that we have heard of and do not hold. Only the engine changes it."""

    # Each announcer's rank, in the order of their turns. A lower rank is asked first.
    announcers: dict[Peer, float] = field(default_factory=dict)
    # When to ask the next announcer; None while no timer runs.
    deadline: float | None = None
    # How many announcers have been asked in vain.
    attempts: int = 0


class Plumtree(Generic[Key, Peer, Item]):
    def __init__(self) -> None:
        # No table keeps an empty entry, so an idle key costs nothing.
        self._eager: dict[Key, _Eager[Peer]] = {}
        # The last tuple made. The keys that are grafted to one peer in a row all share it.
        self._alone: tuple[Peer] | None = None
        self._lazy: dict[Key, dict[Peer, None]] = {}
        self._missing: dict[tuple[Key, Item], Missing[Peer]] = {}
        # Entries whose time no longer matches their item's deadline are skipped when they surface.
        self._timers: list[tuple[float, int, tuple[Key, Item]]] = []
        self._tickets = count()

    # Links. A collection that is returned holds only until the key's links change.

    def eager(self, key: Key) -> Collection[Peer]:
        return self._eager.get(key, ())

    def lazy(self, key: Key) -> Collection[Peer]:
        return self._lazy.get(key, ())

    def keys(self) -> list[Key]:
        """The keys that have any link."""
        return list(self._eager | self._lazy)

    def add(self, key: Key, peer: Peer) -> None:
        """Link a peer lazily, unless it is linked already."""
        if peer not in self.eager(key):
            self._lazy.setdefault(key, {})[peer] = None

    def graft(self, key: Key, peer: Peer) -> bool:
        """Make a link eager. True if it was not."""
        peers = self._eager.get(key)
        if peers is None:
            if self._alone is None or peer not in self._alone:
                self._alone = (peer,)
            self._eager[key] = self._alone
        elif peer in peers:
            return False
        elif isinstance(peers, tuple):
            self._eager[key] = {peers[0]: None, peer: None}
        else:
            peers[peer] = None
        _discard(self._lazy, key, peer)
        return True

    def prune(self, key: Key, peer: Peer) -> bool:
        """Make an eager link lazy. True if it was eager."""
        if not _discard(self._eager, key, peer):
            return False
        self._lazy.setdefault(key, {})[peer] = None
        return True

    def remove(self, key: Key, peer: Peer) -> bool:
        """Drop a link. True if it was eager."""
        _discard(self._lazy, key, peer)
        return _discard(self._eager, key, peer)

    def remove_peer(self, peer: Peer, among: Collection[Key] | None = None) -> list[Key]:
        """Drop all of a peer's links and announcements. Returns the keys where it was eager.

        A caller that knows `among` which keys those are saves a search of them all.
        """
        for key in [key for key, peers in self._lazy.items() if peer in peers]:
            _discard(self._lazy, key, peer)
        for key, item in [slot for slot, gap in self._missing.items() if peer in gap.announcers]:
            self.retract(key, item, peer)
        if among is not None:
            return [key for key in among if _discard(self._eager, key, peer)]
        orphaned = [key for key, peers in self._eager.items() if peer in peers]
        if len(orphaned) == len(self._eager) == countOf(self._eager.values(), (peer,)):
            self._eager.clear()  # It was every key's only eager link, as in a first sync.
        else:
            for key in orphaned:
                _discard(self._eager, key, peer)
        return orphaned

    def grow(
        self, key: Key, size: int, random: Random, eligible: Callable[[Peer], bool] | None = None
    ) -> list[Peer]:
        """Graft random lazy links until `size` are eager. Returns those grafted."""
        candidates = list(filter(eligible, self.lazy(key)) if eligible else self.lazy(key))
        wanted = max(0, min(size - len(self.eager(key)), len(candidates)))
        return [peer for peer in random.sample(candidates, wanted) if self.graft(key, peer)]

    def shrink(
        self, key: Key, size: int, random: Random, protected: Collection[Peer] = ()
    ) -> list[Peer]:
        """Prune random eager links until `size` are left. Returns those pruned."""
        candidates = [peer for peer in self.eager(key) if peer not in protected]
        excess = max(0, min(len(self.eager(key)) - size, len(candidates)))
        return [peer for peer in random.sample(candidates, excess) if self.prune(key, peer)]

    def rotate(
        self, key: Key, size: int, eligible: Callable[[Peer], bool] | None = None
    ) -> list[Peer]:
        """The `size` lazy links that have waited longest for a turn. They go to the back."""
        peers = self._lazy.get(key, {})
        chosen = list(islice(filter(eligible, peers) if eligible else peers, size))
        for peer in chosen:
            peers[peer] = peers.pop(peer)
        return chosen

    # Missing items.

    def missing(self, key: Key, item: Item) -> Missing[Peer] | None:
        return self._missing.get((key, item))

    def all_missing(self) -> Collection[tuple[Key, Item]]:
        return self._missing.keys()

    def announce(
        self, key: Key, item: Item, peer: Peer, deadline: float, rank: float = 0
    ) -> Missing[Peer]:
        """Record that a peer has an item. Starts the item's timer unless it runs already."""
        missing = self._missing.get((key, item))
        if missing is None:
            missing = self._missing[key, item] = Missing()
        missing.announcers[peer] = rank
        if missing.deadline is None:
            self.wait_until(key, item, deadline)
        return missing

    def retract(self, key: Key, item: Item, peer: Peer) -> None:
        """Take back one announcement. An item that nobody offers is no longer missing."""
        missing = self._missing.get((key, item))
        if missing is not None:
            missing.announcers.pop(peer, None)
            if not missing.announcers:
                del self._missing[key, item]

    def arrived(self, key: Key, item: Item) -> Missing[Peer] | None:
        """Stop waiting for an item. Returns what was known of it, if it was missing."""
        return self._missing.pop((key, item), None)

    def progressed(self, key: Key, item: Item, deadline: float) -> None:
        """Part of an item arrived: whoever sends it has until `deadline` for the next part."""
        missing = self._missing.get((key, item))
        if missing is not None:
            missing.attempts = 0
            self.wait_until(key, item, deadline)

    def wait_until(self, key: Key, item: Item, deadline: float) -> None:
        """Set a missing item's timer, in place of any that runs."""
        missing = self._missing.get((key, item))
        if missing is None:
            return
        missing.deadline = deadline
        heappush(self._timers, (deadline, next(self._tickets), (key, item)))
        if len(self._timers) > 4 * len(self._missing) + 64:
            self._timers[:] = filter(self._is_current, self._timers)
            heapify(self._timers)

    def overdue(self, now: float) -> Iterator[tuple[Key, Item]]:
        """The missing items whose timers have run out. Each timer stops as it is reported."""
        while (deadline := self.next_deadline()) is not None and deadline <= now:
            slot = heappop(self._timers)[2]
            self._missing[slot].deadline = None
            yield slot

    def next_announcer(self, key: Key, item: Item, besides: Collection[Peer] = ()) -> Peer | None:
        """Whom to ask for a missing item: the best rank, and among equals each in turn."""
        missing = self._missing.get((key, item))
        if missing is None:
            return None
        ranks = missing.announcers
        others = [peer for peer in ranks if peer not in besides]
        if not others:
            return None
        chosen = min(others, key=ranks.__getitem__)
        ranks[chosen] = ranks.pop(chosen)
        missing.attempts += 1
        return chosen

    def next_deadline(self) -> float | None:
        timers = self._timers
        while timers and not self._is_current(timers[0]):
            heappop(timers)
        return timers[0][0] if timers else None

    def _is_current(self, timer: tuple[float, int, tuple[Key, Item]]) -> bool:
        missing = self._missing.get(timer[2])
        return missing is not None and missing.deadline == timer[0]


def _discard(
    table: dict[Key, dict[Peer, None]] | dict[Key, _Eager[Peer]], key: Key, peer: Peer
) -> bool:
    peers = table.get(key)
    if peers is None or peer not in peers:
        return False
    if isinstance(peers, tuple) or len(peers) == 1:
        del table[key]
    else:
        del peers[peer]
    return True
