"""The replicator's timers and limits."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Settings:
    # Seconds that a source which claims to be ahead may send nothing. The same as in ssb-ebt.
    timeout: float = 3.0
    # Seconds that a source gets to pass on what a lazy peer has announced. About one slow hop.
    grace: float = 0.25
    # Whether a feed that we hold but do not want is still served.
    serve_unwanted: bool = True
    # How many of the feeds that a peer once declined are named again in each opening. No digest
    # covers them, and a crash can leave each side believing that the other declined.
    declines_rechecked: int = 4
    notes_per_frame: int = 4096
    # A peer may send this many notes at once, and this many a second after that.
    max_notes_burst: int = 2_000_000
    max_notes_per_second: int = 50_000
    # Refusals that may wait for a peer which names unknown feeds faster than it reads.
    max_unknown_feeds: int = 250_000
