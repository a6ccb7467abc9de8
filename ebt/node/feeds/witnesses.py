"""The peers that a restored node must hear from before it signs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ebt_node.node.runtime import count_down
from ebt_node.storage.keys import ids


class Witnesses:
    """The peers that the node is set to dial, and the pubs that its own feed names.

    Each of them may have been the only one to get the last message that was signed.
    """

    def __init__(self, own_id: str, dialled: Iterable[str], pubs: Iterable[str]) -> None:
        self._own_id = own_id
        self._visited: Counter[str] = Counter()
        self.everyone: dict[str, None] = {}
        self._pubs: set[str] = set()
        for peer in dialled:
            self.set_dialled(peer, True)
        self.add_pubs(pubs)

    def is_trusted(self, peer: str) -> bool:
        """Whether the owner chose this peer, so that its word about our feeds counts unproved."""
        return peer in self._visited or peer in self.everyone

    @contextmanager
    def visiting(self, peer: str) -> Iterator[None]:
        """The owner is syncing with this peer. It is trusted meanwhile, and never waited for."""
        self._visited[peer] += 1
        try:
            yield
        finally:
            count_down(self._visited, peer)

    def set_dialled(self, peer: str, dialled: bool) -> None:
        if dialled:
            self._add(peer)
        elif peer not in self._pubs:
            self.everyone.pop(peer, None)

    def add_pubs(self, pubs: Iterable[str]) -> None:
        for pub in pubs:
            self._pubs.add(pub)
            self._add(pub)

    def _add(self, peer: str) -> None:
        """A libp2p peer carries no feeds, so it is no witness."""
        if peer != self._own_id and ids.is_feed_id(peer):
            self.everyone[peer] = None
