"""Checks that request skipping was right.

Skipping assumes that neither side ever moves backwards. A peer that was wiped, rolled back or
forked breaks that, and both would stay silent for good. So each sends one number that sums up the
feeds which neither named. If the two differ, each sends one number a bucket, and names the feeds
of the buckets that differ.
"""

from hashlib import blake2b
from zlib import crc32

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import Digest
from ebt_node.storage.formats.records import Head

FEEDS_PER_BUCKET = 32
MAX_BUCKETS = 1 << 15


def sample(feeds: list[str], size: int, now: float) -> list[str]:
    """A few feeds, and others at another time."""
    salt = crc32(repr(now).encode())
    return [feeds[(salt + step) % len(feeds)] for step in range(min(size, len(feeds)))]


class SkipCheck:
    """One connection's exchange of digests over the feeds that the openings left out."""

    def __init__(self) -> None:
        # The hash of each feed that was skipped, and the XOR of them all.
        self._skipped: dict[str, int] = {}
        self._sum = 0
        self._ours: Digest | None = None
        self.done = False

    def skip(self, feed: str, head: Head) -> None:
        """Our opening leaves this feed out.

        `first` is the lower of ours and the peer's, so the digests differ once either side has
        gained a past that both lacked.
        """
        summary = blake2b(b"%b %d %b" % (feed.encode(), head.sequence, head.id), digest_size=8)
        if head.first > 1:
            summary.update(b" %d" % head.first)
        self._skipped[feed] = number = int.from_bytes(summary.digest())
        self._sum ^= number

    def leave_out(self, feed: str) -> None:
        """The peer's opening notes named this feed."""
        self._sum ^= self._skipped.pop(feed, 0)

    def start(self) -> Digest:
        """Our first digest, once both openings are known."""
        self._ours = Digest(len(self._skipped), (self._sum,))
        return self._ours

    def compare(self, theirs: Digest) -> tuple[Digest | None, list[str]]:
        """The finer digest to send, if any, and the feeds to name."""
        ours = self._ours
        if ours is None or len(ours.buckets) != len(theirs.buckets):
            raise ProtocolError("the peer sent a digest out of turn")
        size = len(ours.buckets)
        if size == 1 and ours != theirs:
            feeds = max(ours.feeds, theirs.feeds)
            return self._digest(min(2 + feeds // FEEDS_PER_BUCKET, MAX_BUCKETS)), []
        self.done = True
        differing = {n for n in range(size) if ours.buckets[n] != theirs.buckets[n]}
        if not differing:
            return None, []
        return None, [feed for feed in self._skipped if crc32(feed.encode()) % size in differing]

    def _digest(self, size: int) -> Digest:
        buckets = [0] * size
        for feed, number in self._skipped.items():
            buckets[crc32(feed.encode()) % size] ^= number
        self._ours = Digest(len(self._skipped), tuple(buckets))
        return self._ours
