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
from ebt_node.config.settings import Config
from ebt_node.errors import (
    EbtError,
    InvalidInputError,
    NetworkError,
    NotFoundError,
    RemoteError,
    StorageError,
)
from ebt_node.netproto.ssb import invites as wire
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.netproto.ssb.room_address import PubAddress
from ebt_node.node.arguments import check_note, whole_number
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.invites import codes
from ebt_node.node.invites.codes import InviteCode, Terms
from ebt_node.node.peers.gater import Invitations
from ebt_node.node.peers.manager import ConnectionManager, GuestArrived
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Tasks, at_most, log, now_ms
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import contacts, indexes, readers, sharing, signing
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
        addresses: Callable[[], Sequence[PubAddress]],
        config: Callable[[], Config],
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
        self._config = config
        self._tasks = Tasks()
        self._kept_out: set[SsbPeer] = set()
        # The ids by which the other guests go.
        self._aliases: set[str] = set()
        self._redeeming = asyncio.Lock()

    async def create(
        self, uses: int, days: float | None, note: str | None, share: str | Sequence[str]
    ) -> InviteCode:
        if not (addresses := self._addresses()):
            raise NetworkError(
                'an invite needs a node that listens; open it with listen="HOST:PORT",'
                " or connect it to a room"
            )
        if self._has_members_of_another():
            raise InvalidInputError(
                f"only {self._holdings.members.feed} admits members here; create the invite there"
            )
        _check_terms(uses, days, note)
        terms = await self._terms(shared_logs(share))
        seed, now = os.urandom(SEED_BYTES), time.time()
        expires = None if days is None else now + days * DAY_SECONDS
        invite = Invite(Identity.from_seed(seed).id, uses, 0, expires, note, list(terms.logs))

        def added(dropped: str | None) -> None:
            self._invitations.keys.discard(dropped or "")
            self._invitations.keys.add(invite.id)

        await self._committer.submit(lambda db: invites.add(db, invite, now), added)
        return codes.format_code(addresses, seed, terms)

    async def given_out(self) -> list[Invite]:
        return await self._store.read(invites.everything)

    async def revoke(self, invite: str) -> None:
        """`invite` is its id or its code."""
        if isinstance(invite, str) and pasted.unwrap(invite).startswith("@") and "~" not in invite:
            key = ids.parse_feed_id(invite)
        else:
            key = Identity.from_seed(codes.parse(invite).seed).id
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

    def _has_members_of_another(self) -> bool:
        """Our follow would then let nobody in."""
        return self._holdings.members.feed not in (None, self._identity.id)

    async def _terms(self, logs: list[str]) -> Terms:
        config, relays = self._config(), None
        for name in logs:
            ids.log_key(self._identity.id, name)  # It refuses a bad name.
        if config.allow is not None and config.members_of is None:
            named = await self._store.read(indexes.pubs_named_by, self._identity.id)
            let_in = (pub for pub in named if not self._manager.objection(pub, is_chosen=False))
            relays = tuple(itertools.islice(let_in, codes.MAX_RELAYS))
        return Terms(parse_caps(config.caps), config.members_of is not None, relays, tuple(logs))

    async def _wait_for(self, guest: SsbPeer) -> None:
        guest.connection.start(guest.calls, guest.streams)
        self._kept_out.add(guest)
        try:
            await at_most(GUEST_SECONDS, guest.connection.wait_closed())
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
        if self._has_members_of_another():
            raise RemoteError(f"only {self._holdings.members.feed} admits members; ask it instead")
        try:
            async with self._redeeming:
                await self._committer.flush()  # A follow or a block may be on its way.
                invite, me = await self._store.read(invites.find, key), self._identity
                lacks_logs = bool(invite and invite.share) and await self._committer.submit(
                    lambda db: bool(_closed_logs(db, me, key, feed))
                )
                self._check(feed, invite, lacks_logs)
                signed = await self._publisher.sign(
                    me.id,
                    lambda db: _admit(db, me, key, feed, self._config().readers),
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

    def _check(self, feed: str, invite: Invite | None, lacks_logs: bool) -> None:
        """Raises unless a use of the invite is to be spent on this feed."""
        objection = self._manager.objection(feed, is_chosen=False)
        is_let_in = self._graph.is_followed(feed) and objection is None and not lacks_logs
        if invite is None or not invite.is_open(time.time()):
            # A closed invite tells its holder of no follow but those that an invite made.
            is_repeat = is_let_in and feed in self._invitations.members and invite and invite.used
            raise RemoteError(wire.ALREADY_FOLLOWING if is_repeat else wire.EXPIRED)
        if self._holdings.is_blocked(feed):
            raise RemoteError(_BLOCKED)
        if is_let_in:
            raise RemoteError(wire.ALREADY_FOLLOWING)


def shared_logs(share: object) -> list[str]:
    """The names in the argument `share`, which may be one name or several."""
    names = [share] if isinstance(share, str) else share
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise InvalidInputError("share must be a log's name, or a list of them")
    if len(unique := list(dict.fromkeys(names))) > codes.MAX_LOGS:
        raise InvalidInputError(f"an invite shares at most {codes.MAX_LOGS} logs")
    return unique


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


def _admit(
    db: sqlite3.Connection, identity: Identity, key: str, feed: str, default_readers: Sequence[str]
) -> signing.Signed:
    """The use, the follow and the grants share a transaction, so no race or crash can part them."""
    invite = invites.find(db, key)
    if invite is None or not invite.is_open(time.time()):
        raise RemoteError(wire.EXPIRED)
    # A block may have come while the guest waited.
    if contacts.blocked_among(db, identity, [feed]):
        raise RemoteError(_BLOCKED)
    follow = {"type": "contact", "contact": feed, "following": True, "pub": True}
    signed = signing.publish(db, identity, [follow], now_ms())
    for closed in _closed_logs(db, identity, key, feed):
        grants = sharing.share(db, identity, closed, [feed], now_ms(), defaults=default_readers)
        signed.outcomes.extend(grants)
    invites.spend(db, key, feed)
    return signed


def _closed_logs(db: sqlite3.Connection, identity: Identity, key: str, feed: str) -> list[str]:
    """Those of an invite's logs that this feed cannot read from their start."""
    invite = invites.find(db, key)
    if invite is None or not invite.share:
        return []
    readers.catch_up(db, identity)
    return [
        log
        for log in (ids.log_key(identity.id, name) for name in invite.share)
        if not sharing.is_log_public(db, log)
        and not readers.reads_from_start(db, log, feed)
        # The invite that it came in by must not undo an `unshare`.
        and not (invite.used and readers.removed_at(db, log, feed))
    ]
