"""The node's own follows and blocks, which it makes both in public and in private."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Self

from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import private_contacts, reading
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW, UNFOLLOW
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.keys.identity import Identity

# A node that starts looks through at most about this many own messages for private ones.
MAX_UNINDEXED = 1_000

Edges = Mapping[str, int]


class OwnContacts:
    """Merges the two kinds into one edge a contact: any block wins, and then any follow."""

    def __init__(
        self, identity: Identity, committer: Committer, public: Edges, private: Edges
    ) -> None:
        self._identity = identity
        self._committer = committer
        self._public = dict(public)
        self._private = dict(private)

    @classmethod
    async def load(
        cls, store: Store, committer: Committer, identity: Identity, public: Edges
    ) -> Self:
        private = await store.read(private_contacts.edges, identity)
        contacts = cls(identity, committer, public, private)
        if store.writable:
            head = await store.read(reading.head, identity.id)
            unindexed = head.sequence - await store.read(private_contacts.indexed_to)
            if unindexed > (0 if private else MAX_UNINDEXED):
                contacts._update_index()
        return contacts

    def edges(self) -> dict[str, int]:
        return self._merged([*self._public, *self._private])

    def hear(self, appended: Appended) -> dict[str, int]:
        """Take in new messages of the own feed. Returns the edges that they bear on."""
        records = () if appended.indexed.only_about_keys else appended.added
        boxed = [record.body for record in records if record.content is None]
        private = private_contacts.read(self._identity, boxed)
        before, head = appended.added[0].first - 1, appended.head.sequence
        if private or before // MAX_UNINDEXED != head // MAX_UNINDEXED:
            self._update_index()
        self._public |= appended.indexed.edges
        self._private |= private
        return self._merged([*appended.indexed.edges, *private])

    def replace_public(self, edges: Edges) -> dict[str, int]:
        """The own feed was cut short, and says only this in public. Returns all edges."""
        self._public = dict(edges)
        return self.edges()

    def _update_index(self) -> None:
        """If this fails, the next start only has more to look through."""
        self._committer.submit_quietly(partial(private_contacts.catch_up, identity=self._identity))

    def _merged(self, contacts: Iterable[str]) -> dict[str, int]:
        merged = {}
        for contact in contacts:
            said = self._public.get(contact), self._private.get(contact)
            merged[contact] = BLOCK if BLOCK in said else FOLLOW if FOLLOW in said else UNFOLLOW
        return merged
