"""Runs that were accepted from peers and are still on their way to the disk."""

from collections import Counter
from dataclasses import dataclass

from ebt_node.netproto.ebt.frames import Run


@dataclass(slots=True)
class _Flight:
    """The runs of one feed that are being checked or written."""

    last: int
    runs: int = 0
    # One of the runs failed, so those behind it will not fit either.
    spoiled: bool = False


class Intake:
    """Counts the runs in flight for each feed and peer, so that the next can be taken at once."""

    def __init__(self) -> None:
        self._flights: dict[str, _Flight] = {}
        self._senders: Counter[str] = Counter()

    def has_feed(self, feed: str) -> bool:
        return feed in self._flights

    def has_sender(self, peer: str) -> bool:
        return peer in self._senders

    def reached(self, feed: str, held: int) -> int:
        """The sequence that we will hold if all goes well."""
        flight = self._flights.get(feed)
        return held if flight is None else max(held, flight.last)

    def admit(self, peer: str, run: Run) -> bool:
        flight = self._flights.setdefault(run.feed, _Flight(run.last))
        if flight.spoiled:
            return False
        flight.last = run.last
        flight.runs += 1
        self._senders[peer] += 1
        return True

    def settle(self, peer: str, run: Run, held: int) -> bool:
        """A run is stored or has failed. True if the feed must be asked for again from `held`."""
        self._senders[peer] -= 1
        if not self._senders[peer]:
            del self._senders[peer]
        flight = self._flights[run.feed]
        flight.runs -= 1
        flight.spoiled |= held < run.last
        if flight.runs:
            return False
        del self._flights[run.feed]
        return flight.spoiled
