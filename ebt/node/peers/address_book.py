"""The peers that the owner chose to stay connected to, and where to dial each."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.addresses import Addresses, PeerAddress, is_only_room, parse_one
from ebt_node.node.events import Emit, Event
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.network import peers

MAX_ADDRESSES = 8


@dataclass(frozen=True, slots=True)
class AddressBookChanged(Event):
    """A peer was put in the address book, or taken out of it."""

    peer_id: str
    # False also for a room that is listed as nothing more.
    is_listed: bool


class AddressBook:
    """Keeps several addresses for a peer. Only one that has worked can displace another.

    They are stored in the order in which to try them: the last that worked comes first.
    """

    def __init__(
        self,
        stored: list[peers.KnownPeer],
        in_file: dict[str, str],
        committer: Committer,
        emit: Emit,
    ) -> None:
        self._committer = committer
        self._emit = emit
        self._texts = {peer.id: peer.address.split(";") for peer in stored if peer.address}
        self._in_file = in_file

    @classmethod
    async def load(cls, store: Store, committer: Committer, emit: Emit) -> Self:
        in_file = await store.read(peers.configured)
        return cls(await store.read(peers.known), in_file, committer, emit)

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __contains__(self, peer_id: str) -> bool:
        return peer_id in self._texts

    def is_listed_as_peer(self, peer_id: str) -> bool:
        return peer_id in self and not is_only_room(self.addresses(peer_id))

    def best(self, peer_id: str) -> str:
        return self._texts[peer_id][0]

    def addresses(self, peer_id: str) -> list[PeerAddress]:
        """One for a transport that this process lacks is left out, and stays in the book."""
        found = []
        for text in self._texts.get(peer_id, ()):
            with suppress(InvalidInputError):
                found.append(parse_one(text))
        return list(filter(None, found))

    async def add(self, addresses: Addresses, worked: PeerAddress | None = None) -> None:
        """`worked` is the address at which the peer has just answered, if we dialled it."""
        first = [str(worked)] if worked in addresses else []
        await self._change(addresses[0].id, lambda old: [*first, *old, *map(str, addresses)])

    async def promote(self, worked: PeerAddress) -> None:
        await self._change(worked.id, lambda old: old and [str(worked), *old])

    async def remove(self, peer_id: str) -> None:
        await self._change(peer_id, lambda _: [])

    async def follow_config(self, in_file: Addresses, in_use: Addresses) -> dict[str, str]:
        """Remove the addresses that config.toml has ceased to name. Returns each with its peer.

        A peer goes whole if the file names it no more. `in_use` may come from a flag, whose
        addresses stay until their peer is disconnected.
        """
        named = {str(address): address.id for address in (*in_file, *in_use)}
        gone = {text: peer_id for text, peer_id in self._in_file.items() if text not in named}
        still_named = set(named.values())
        for text, peer_id in gone.items():
            if peer_id in still_named:
                await self._change(peer_id, partial(_without, text))
            else:
                await self.remove(peer_id)
        used = {*map(str, in_use), *self._in_file}
        listed = {str(address): address.id for address in in_file if str(address) in used}
        if listed != self._in_file:
            await self._committer.submit(partial(peers.set_configured, addresses=listed))
            self._in_file = listed
        return gone

    async def _change(self, peer_id: str, edit: Callable[[list[str]], list[str]]) -> None:
        def write(db: sqlite3.Connection) -> list[str]:
            stored = peers.address_of(db, peer_id)
            texts = list(dict.fromkeys(edit(stored.split(";") if stored else [])))[:MAX_ADDRESSES]
            if (joined := ";".join(texts) or None) != stored:
                peers.set_address(db, peer_id, joined)
            return texts

        def written(texts: list[str]) -> None:
            if texts:
                self._texts[peer_id] = texts
            else:
                self._texts.pop(peer_id, None)
            self._emit(AddressBookChanged(peer_id, self.is_listed_as_peer(peer_id)))

        await self._committer.submit(write, written)


def _without(text: str, texts: list[str]) -> list[str]:
    return [one for one in texts if one != text]
