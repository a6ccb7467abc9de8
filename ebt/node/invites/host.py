"""Gives out invites, and receives those who come with one."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import sqlite3
import time
from functools import partial
from typing import Any, Self

from ebt_node.errors import EbtError, NotFoundError, RemoteError, StorageError
from ebt_node.netproto.ssb import invites as wire
from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.node.feeds import signing
from ebt_node.node.feeds.ledger import now_ms
from ebt_node.node.parts import Parts
from ebt_node.node.peers import manifest
from ebt_node.node.peers.peer import Peer
from ebt_node.node.waiting import Tasks, log
from ebt_node.storage.db import invites
from ebt_node.storage.db.indexes import FOLLOW
from ebt_node.storage.db.invites import Invite
from ebt_node.storage.formats import messages
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import SEED_BYTES, Identity

# A guest that the allow list keeps out has one call to make.
GUEST_SECONDS = 30.0


class Host:
    """Receives guests: those who connect with an invite's key."""

    def __init__(self, parts: Parts, keys: set[str], invited: set[str]) -> None:
        self._parts = parts
        self._keys = keys
        self._invited = invited
        self._tasks = Tasks()
        self._kept_out: set[Connection] = set()
        # The ids by which the other guests go.
        self._aliases: set[str] = set()
        self._redeeming = asyncio.Lock()
        parts.connections.is_member = self._is_member
        parts.connections.is_guest = keys.__contains__
        parts.connections.reception = lambda guest: self._tasks.spawn(self._receive(guest))

    @classmethod
    async def open(cls, parts: Parts) -> Self:
        return cls(
            parts, *await parts.store.read(lambda db: (invites.keys(db), invites.invited(db)))
        )

    async def create(
        self, address: Address, uses: int, seconds: float | None, note: str | None
    ) -> str:
        seed, now = os.urandom(SEED_BYTES), time.time()
        expires = None if seconds is None else now + seconds
        invite = Invite(Identity.from_seed(seed).id, uses, 0, expires, note)

        def added(dropped: str | None) -> None:
            self._keys.discard(dropped or "")
            self._keys.add(invite.id)

        await self._parts.ledger.committer.submit(lambda db: invites.add(db, invite, now), added)
        return wire.format_code(address, seed)

    async def revoke(self, key: str) -> None:
        if not await self._parts.ledger.committer.submit(partial(invites.revoke, key=key)):
            raise NotFoundError("this node gave out no such invite; see `invite list`")
        for connection in self._kept_out:
            if connection.remote_id == key:
                connection.close()

    async def close(self) -> None:
        await self._tasks.close()

    def _is_member(self, feed: str) -> bool:
        return feed in self._invited and self._follows(feed)

    def _follows(self, feed: str) -> bool:
        edges = self._parts.ledger.interests.graph.edges
        return edges.get(self._parts.identity.id, {}).get(feed) == FOLLOW

    async def _receive(self, connection: Connection) -> None:
        """A guest may use its invite, and do what any stranger may.

        Apps such as Manyverse go on dialling the pub with the invite's key for ever.
        """
        guest = Peer(connection, None, {wire.USE: partial(self._use, connection.remote_id)})
        if self._parts.connections.objection(connection.remote_id) is None:
            await self._serve_as_peer(guest)
            return
        manifest.attach(self._parts.identity.id, guest)
        connection.start(guest.calls, guest.streams)
        self._kept_out.add(connection)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(connection.wait_closed(), GUEST_SECONDS)
        finally:
            self._kept_out.remove(connection)
            connection.close()

    async def _serve_as_peer(self, guest: Peer) -> None:
        """Several people may share one key, so each gets an id of its own and an empty clock."""
        ledger, connections = self._parts.ledger, self._parts.connections
        aliases = (_alias(guest.connection, number) for number in itertools.count())
        guest.alias = alias = next(one for one in aliases if one not in self._aliases)
        self._aliases.add(alias)
        try:
            with contextlib.suppress(StorageError):  # `invite.use` tells the guest of that.
                await ledger.committer.submit(partial(invites.forget_clock, peer=alias))
            connections.register(guest)
            await ledger.changed.until(lambda: connections.peers.get(alias) is not guest)
        finally:
            self._aliases.remove(alias)
            guest.connection.close()

    async def _use(self, key: str, arguments: list[Any]) -> dict[str, Any]:
        parts = self._parts
        feed = arguments[0].get("feed") if arguments and isinstance(arguments[0], dict) else None
        if not ids.is_feed_id(feed) or feed == parts.identity.id:
            raise RemoteError("feed to follow is missing")

        def welcomed(signed: signing.Signed) -> None:
            self._invited.add(feed)
            parts.ledger.announce(signed.outcomes, signed_here=True)
            log.info("now following %s, who came with an invite", feed)

        try:
            async with self._redeeming:
                await parts.safeguard.clear(parts.identity.id, force=False)
                await parts.ledger.committer.flush()  # A follow or a block may be on its way.
                self._check(feed, await parts.store.read(invites.find, key))
                admit = partial(_admit, identity=parts.identity, key=key, feed=feed)
                signed = await parts.ledger.committer.submit(admit, welcomed)
        except RemoteError:
            raise
        except EbtError as error:
            # The cause may name our files, which are not the guest's business.
            log.warning("cannot honour an invite: %s", error)
            raise RemoteError("the pub cannot publish just now; try again later") from None
        return messages.decode_message(*signed.bodies[0]).to_json()

    def _check(self, feed: str, invite: Invite | None) -> None:
        """Raises unless a use of the invite is to be spent on this feed."""
        parts = self._parts
        is_let_in = self._follows(feed) and parts.connections.objection(feed) is None
        if invite is None or not invite.is_open(time.time()):
            # A closed invite tells its holder of no follow but those that an invite made.
            is_repeat = is_let_in and feed in self._invited and invite is not None and invite.used
            raise RemoteError(wire.ALREADY_FOLLOWING if is_repeat else wire.EXPIRED)
        if parts.ledger.ebt.holdings.blocks(parts.identity.id, feed):
            raise RemoteError("the pub blocks this feed")
        if is_let_in:
            raise RemoteError(wire.ALREADY_FOLLOWING)


def _alias(connection: Connection, number: int) -> str:
    """The first is the invite's own id. Nobody has the secret of the others."""
    digest = hashlib.sha256(connection.remote_key + b"%d" % number).digest()
    return ids.feed_id(digest) if number else connection.remote_id


def _admit(db: sqlite3.Connection, identity: Identity, key: str, feed: str) -> signing.Signed:
    """The use and the follow share one transaction, so no race or crash can part them."""
    invite = invites.find(db, key)
    if invite is None or not invite.is_open(time.time()):
        raise RemoteError(wire.EXPIRED)
    follow = {"type": "contact", "contact": feed, "following": True, "pub": True}
    signed = signing.publish(db, identity, [follow], now_ms())
    invites.spend(db, key, feed)
    return signed
