"""Gives out invites, and receives those who come with one."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ebt_node import pasted
from ebt_node.errors import (
    EbtError,
    InvalidInputError,
    NetworkError,
    NotFoundError,
    RemoteError,
    StorageError,
)
from ebt_node.netproto.ssb import invites as wire
from ebt_node.netproto.ssb.address import Address
from ebt_node.node.arguments import check_note, whole_number
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.peers.gater import Invitations
from ebt_node.node.peers.manager import ConnectionManager, GuestArrived
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Tasks, log, now_ms
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import contacts, signing
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import SEED_BYTES, Identity
from ebt_node.storage.network import invites, peers
from ebt_node.storage.network.invites import Invite

DAY_SECONDS = 24 * 3600
DEFAULT_INVITE_DAYS = 30
MAX_INVITE_USES = 1_000_000
MAX_INVITE_DAYS = 36_500
# A guest that the allow list keeps out has one call to make.
GUEST_SECONDS = 30.0
_BLOCKED = "the pub blocks this feed"


class InviteHost:
    """Makes and revokes invites, and receives guests: those who connect with an invite's key."""

    def __init__(
        self,
        identity: Identity,
        store: Store,
        committer: Committer,
        publisher: Publisher,
        holdings: Holdings,
        graph: FollowGraph,
        invitations: Invitations,
        manager: ConnectionManager,
        addresses: Callable[[], Sequence[Address]],
    ) -> None:
        self._identity = identity
        self._store = store
        self._committer = committer
        self._publisher = publisher
        self._holdings = holdings
        self._graph = graph
        self._invitations = invitations
        self._manager = manager
        self._addresses = addresses
        self._tasks = Tasks()
        self._kept_out: set[SsbPeer] = set()
        # The ids by which the other guests go.
        self._aliases: set[str] = set()
        self._redeeming = asyncio.Lock()

    async def create(self, uses: int, days: float | None, note: str | None) -> str:
        if not (addresses := self._addresses()):
            raise NetworkError(
                'an invite needs a node that listens; open it with listen="HOST:PORT"'
            )
        _check_terms(uses, days, note)
        seed, now = os.urandom(SEED_BYTES), time.time()
        expires = None if days is None else now + days * DAY_SECONDS
        invite = Invite(Identity.from_seed(seed).id, uses, 0, expires, note)

        def added(dropped: str | None) -> None:
            self._invitations.keys.discard(dropped or "")
            self._invitations.keys.add(invite.id)

        await self._committer.submit(lambda db: invites.add(db, invite, now), added)
        return wire.format_code(addresses[0], seed)

    async def given_out(self) -> list[Invite]:
        return await self._store.read(invites.everything)

    async def revoke(self, invite: str) -> None:
        """`invite` is its id or its code."""
        if isinstance(invite, str) and pasted.unwrap(invite).startswith("@") and "~" not in invite:
            key = ids.parse_feed_id(invite)
        else:
            key = Identity.from_seed(wire.parse_code(invite)[1]).id
        if not await self._committer.submit(partial(invites.revoke, key=key)):
            raise NotFoundError("this node gave out no such invite; see `invite list`")
        for guest in self._kept_out:
            if guest.key == key:
                guest.connection.close()

    def on_guest(self, event: GuestArrived) -> None:
        """A guest may use its invite, and do what any stranger may.

        Apps such as Manyverse go on dialling the pub with the invite's key for ever.
        """
        guest = event.peer
        guest.calls[wire.USE] = partial(self._use, guest.key)
        is_kept_out = self._manager.objection(guest.key, is_chosen=False) is not None
        serving = self._tasks.spawn((self._wait_for if is_kept_out else self._serve)(guest))
        serving.add_done_callback(lambda _: guest.connection.close())

    async def close(self) -> None:
        await self._tasks.close()

    async def _wait_for(self, guest: SsbPeer) -> None:
        guest.connection.start(guest.calls, guest.streams)
        self._kept_out.add(guest)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(guest.connection.wait_closed(), GUEST_SECONDS)
        finally:
            self._kept_out.remove(guest)

    async def _serve(self, guest: SsbPeer) -> None:
        """Several people may share one key, so each gets an id of its own and an empty clock."""
        aliases = (_alias(guest.key, number) for number in itertools.count())
        guest.id = alias = next(one for one in aliases if one not in self._aliases)
        self._aliases.add(alias)
        try:
            with contextlib.suppress(StorageError):  # `invite.use` tells the guest of that.
                await self._committer.submit(partial(peers.forget_clock, peer=alias))
            self._manager.register(guest)
            await self._manager.changed.until(lambda: self._manager.peers.get(alias) is not guest)
        finally:
            self._aliases.remove(alias)

    async def _use(self, key: str, arguments: list[Any]) -> dict[str, Any]:
        feed = arguments[0].get("feed") if arguments and isinstance(arguments[0], dict) else None
        if not ids.is_feed_id(feed) or feed == self._identity.id:
            raise RemoteError("feed to follow is missing")
        try:
            async with self._redeeming:
                await self._committer.flush()  # A follow or a block may be on its way.
                self._check(feed, await self._store.read(invites.find, key))
                signed = await self._publisher.sign(
                    self._identity.id,
                    partial(_admit, identity=self._identity, key=key, feed=feed),
                    on_committed=lambda: self._invitations.members.add(feed),
                )
        except RemoteError:
            raise
        except EbtError as error:
            # The cause may name our files, which are not the guest's business.
            log.warning("cannot honour an invite: %s", error)
            raise RemoteError("the pub cannot publish just now; try again later") from None
        log.info("now following %s, who came with an invite", feed)
        return classic.decode_message(*signed.bodies[0]).to_json()

    def _check(self, feed: str, invite: Invite | None) -> None:
        """Raises unless a use of the invite is to be spent on this feed."""
        objection = self._manager.objection(feed, is_chosen=False)
        is_let_in = self._graph.is_followed(feed) and objection is None
        if invite is None or not invite.is_open(time.time()):
            # A closed invite tells its holder of no follow but those that an invite made.
            is_repeat = is_let_in and feed in self._invitations.members and invite and invite.used
            raise RemoteError(wire.ALREADY_FOLLOWING if is_repeat else wire.EXPIRED)
        if self._holdings.is_blocked(feed):
            raise RemoteError(_BLOCKED)
        if is_let_in:
            raise RemoteError(wire.ALREADY_FOLLOWING)


def _check_terms(uses: object, days: float | None, note: object) -> None:
    if whole_number("uses", uses) > MAX_INVITE_USES:
        raise InvalidInputError(f"an invite has at most {MAX_INVITE_USES} uses")
    if days is not None and not (type(days) in (int, float) and 0 < days <= MAX_INVITE_DAYS):
        raise InvalidInputError(f"days must be a number above 0 and up to {MAX_INVITE_DAYS}")
    check_note(note)


def _alias(key: str, number: int) -> str:
    """The first is the invite's own id. Nobody has the secret of the others."""
    digest = hashlib.sha256(ids.public_key(key) + b"%d" % number).digest()
    return ids.feed_id(digest) if number else key


def _admit(db: sqlite3.Connection, identity: Identity, key: str, feed: str) -> signing.Signed:
    """The use and the follow share one transaction, so no race or crash can part them."""
    invite = invites.find(db, key)
    if invite is None or not invite.is_open(time.time()):
        raise RemoteError(wire.EXPIRED)
    # A block may have come while the guest waited.
    if contacts.blocked_among(db, identity, [feed]):
        raise RemoteError(_BLOCKED)
    follow = {"type": "contact", "contact": feed, "following": True, "pub": True}
    signed = signing.publish(db, identity, [follow], now_ms())
    invites.spend(db, key, feed)
    return signed
