"""The peers that a restored node must hear from before it signs."""

import sqlite3
from collections import Counter
from collections.abc import Sequence

from ebt_node.netproto.libp2p.multiaddr import is_multiaddr
from ebt_node.node.config.settings import Config, plain_address
from ebt_node.storage.db import mentions, peers
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids


class Witnesses:
    """The peers that the node is set to dial, and the pubs that its own feed names.

    Each of them may have been the only one to get the last message that was signed.
    """

    def __init__(self, db: sqlite3.Connection, own_id: str, config: Config) -> None:
        given = (text for text in (*config.connect, *config.join) if not is_multiaddr(text))
        known = (peer.id for peer in peers.known(db) if peer.address is not None)
        self._own_id = own_id
        self._dialled = dict.fromkeys([*(plain_address(text).id for text in given), *known])
        self._pubs = dict.fromkeys(mentions.stored_pubs(db, own_id))
        # Those that the owner is syncing with just now. Their word counts, and none is waited for.
        self.visited: Counter[str] = Counter()
        self._list()

    def set_dialled(self, peer: str, dialled: bool) -> None:
        self._dialled.pop(peer, None)
        if dialled:
            self._dialled[peer] = None
        self._list()

    def add_pubs(self, own_records: Sequence[Record]) -> None:
        if pubs := mentions.read(own_records, mentions.Mentions({}, {})).pubs:
            self._pubs |= dict.fromkeys(pubs)
            self._list()

    def _list(self) -> None:
        """A libp2p peer carries no feeds, so it is none of them."""
        listed = self._dialled | self._pubs
        self.everyone = [peer for peer in listed if peer != self._own_id and ids.is_feed_id(peer)]
