"""The `[pub]` table of the config."""

from dataclasses import dataclass

from ebt_node.checks import check_range
from ebt_node.netproto.ssb.blobs import MAX_COMMON_BYTES
from ebt_node.node.config.settings import Config, section

_MIB = 1 << 20


@dataclass(frozen=True, slots=True)
class PubSettings:
    """Limits on blobs, and how many other pubs to dial."""

    max_blob_bytes: int = MAX_COMMON_BYTES
    # All blobs together. Nothing is fetched past it, and 0 fetches none.
    blob_budget: int = 1024 * _MIB
    # The blobs that feeds within this many hops name are fetched.
    blob_hops: int = 1
    # Fetch what a peer wants and we lack, if we replicate that peer's feed.
    relay_wants: bool = True
    # Stay connected to this many of the pubs that `pub` messages name.
    dial_pubs: int = 0
    # Dial them at loopback and private addresses too.
    private_pubs: bool = False

    def __post_init__(self) -> None:
        # A blob is checked in memory.
        check_range(self, "max_blob_bytes", low=1, high=256 * _MIB)
        check_range(self, "dial_pubs", high=64)


def of(config: Config) -> PubSettings:
    return section(PubSettings, config.pub, "pub.")
