"""Gives out invites, and receives those who come with one."""

import asyncio
import os
import sqlite3
import time
from functools import partial
from typing import Any, Self

from ebt_node.errors import EbtError, NotFoundError, RemoteError
from ebt_node.netproto.ssb import invites as wire
from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.node.feeds import signing
from ebt_node.node.feeds.ledger import now_ms
from ebt_node.node.network.peer import Peer
from ebt_node.node.parts import Parts
from ebt_node.node.pub import manifest
from ebt_node.node.waiting import log
from ebt_node.storage import ids, invites, messages, statements
from ebt_node.storage.identity import SEED_BYTES, Identity
from ebt_node.storage.invites import Invite
from ebt_node.storage.statements import BLOCK, FOLLOW

# A guest has one call to make.
GUEST_SECONDS = 30.0


class Host:
    def __init__(self, parts: Parts, keys: set[str], invited: set[str]) -> None:
        self._parts = parts
        self._keys = keys
        self._invited = invited
        parts.connections.guests.append(self._admits)
        parts.connections.reception = self._receive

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

    def _admits(self, peer_id: str) -> bool:
        """An invite's key, and whoever came in by an invite and is still followed."""
        own_edges = self._parts.ledger.interests.graph.edges.get(self._parts.identity.id, {})
        return peer_id in self._keys or (
            peer_id in self._invited and own_edges.get(peer_id) == FOLLOW
        )

    def _receive(self, connection: Connection) -> bool:
        """A guest is no peer: it gets no feeds, and several may share one key at once."""
        if connection.remote_id not in self._keys:
            return False
        guest = Peer(connection, None, {wire.USE: partial(self._use, connection.remote_id)})
        manifest.attach(self._parts.identity.id, guest)
        connection.start(guest.calls, guest.streams)
        asyncio.get_running_loop().call_later(GUEST_SECONDS, connection.close)
        return True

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
            await parts.safeguard.clear(parts.identity.id, force=False)
            kept_out = feed not in self._invited and parts.connections.objection(feed) is not None
            admit = partial(_admit, identity=parts.identity, key=key, feed=feed, kept_out=kept_out)
            signed = await parts.ledger.committer.submit(admit, welcomed)
        except RemoteError:
            raise
        except EbtError as error:
            # The cause may name our files, which are not the guest's business.
            log.warning("cannot honour an invite: %s", error)
            raise RemoteError("the pub cannot publish just now; try again later") from None
        return messages.decode_message(*signed.bodies[0]).to_json()


async def revoke(parts: Parts, key: str) -> None:
    if not await parts.ledger.committer.submit(partial(invites.revoke, key=key)):
        raise NotFoundError("this node gave out no such invite; see `invite list`")


def _admit(
    db: sqlite3.Connection, identity: Identity, key: str, feed: str, kept_out: bool
) -> signing.Signed:
    """The use and the follow share one transaction, so no race or crash can part them.

    A feed that the allow list keeps out needs the invite even if it is followed already.
    """
    invite, edge = invites.find(db, key), statements.edge(db, identity.id, feed)
    if edge == FOLLOW and not kept_out:
        raise RemoteError(wire.ALREADY_FOLLOWING)
    if invite is None or not invite.is_open(time.time()):
        raise RemoteError(wire.EXPIRED)
    if edge == BLOCK:
        raise RemoteError("the pub blocks this feed")
    follow = {"type": "contact", "contact": feed, "following": True, "pub": True}
    signed = signing.publish(db, identity, [follow], now_ms())
    invites.spend(db, key, feed)
    return signed
