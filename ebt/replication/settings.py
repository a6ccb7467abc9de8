"""The replicator's timers and limits."""

from dataclasses import dataclass

from ebt_node.checks import check_range
from ebt_node.netproto.ebt.native import MAX_ITEMS


@dataclass(frozen=True, slots=True)
class Settings:
    """The `[replication]` table of the configuration."""

    # Seconds that a source which claims to be ahead may send nothing. The same as in ssb-ebt.
    timeout: float = 3.0
    # Seconds that a source gets to pass on what a lazy peer has announced. About one slow hop.
    grace: float = 0.25
    # Whether a feed that we hold but do not want is still served.
    serve_unwanted: bool = True
    # How many of the feeds that a peer once declined are named again in each opening. No digest
    # covers them, and a crash can leave each side believing that the other declined.
    declines_rechecked: int = 4
    notes_per_frame: int = 1024
    # A peer may send this many notes at once, and this many a second after that.
    max_notes_burst: int = 2_000_000
    max_notes_per_second: int = 50_000
    # Refusals that may wait for a peer which names unknown feeds faster than it reads.
    max_unknown_feeds: int = 250_000

    def __post_init__(self) -> None:
        check_range(self, "timeout", "grace", low=0.001)
        check_range(self, "declines_rechecked", low=0)
        check_range(self, "notes_per_frame", low=1, high=MAX_ITEMS)
        check_range(self, "max_notes_burst", "max_notes_per_second", "max_unknown_feeds", low=1)
