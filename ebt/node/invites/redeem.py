"""Redeems an invite: asks the pub to follow us, and says what we then owe it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ebt_node.errors import InvalidInputError, NetworkError, PublishRefusedError, RemoteError
from ebt_node.netproto.addresses import Addresses
from ebt_node.netproto.interfaces import is_every_interface
from ebt_node.netproto.ssb import invites, muxrpc
from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.netproto.ssb.room_address import PubAddress, TunnelAddress
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.invites import codes
from ebt_node.node.invites.codes import Code
from ebt_node.node.invites.settling import LoadConfig, Settling
from ebt_node.node.peers.dial_scheduler import DialScheduler
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.replication.graph import FollowGraph
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import indexes
from ebt_node.storage.keys import ids

ANSWER_SECONDS = 30.0
# A room hangs up on a stranger who has become a member, and so cuts its tunnel.
TRIES_THROUGH_A_ROOM = 3


@dataclass(frozen=True, slots=True)
class Joined:
    """A pub or a room whose invite has been redeemed."""

    # The pub, which now follows this node, or the room.
    id: str
    address: str
    # False while publishing is held. Use the same code again later: that costs no use.
    following: bool
    # The pub's logs that the invite shares, which this node now fetches.
    logs: list[str]
    # On a private network, the addresses of the relays that the pub has named.
    relays: list[str]
    # What became of the settings.
    notes: list[str]
    # It is a room, which follows nobody and is not followed. A running node attends it.
    room: bool = False


@dataclass(frozen=True, slots=True)
class InviteRedeemer:
    """Joins a pub by its invite: is followed, stays connected, and follows it in turn."""

    own_id: str
    store: Store
    publisher: Publisher
    guard: ForkGuard
    graph: FollowGraph
    manager: ConnectionManager
    dial_scheduler: DialScheduler
    settling: Settling
    # It takes a pub's id.
    catch_up_with: Callable[[str], Awaitable[object]]
    request: Callable[[list[str]], Awaitable[object]]
    # Gives the room that it has joined, or None if the invite is not a room's.
    join_room: Callable[[str], Awaitable[Addresses | None]]
    # Leaves out the addresses that do not pass the address filter.
    vet: Callable[[Sequence[PubAddress]], Awaitable[tuple[PubAddress, ...]]]

    async def use(self, text: str, load: LoadConfig) -> Joined:
        """Nothing here changes until the pub has answered, and each later step can be repeated."""
        if (room := await self.join_room(text)) is not None:
            return Joined(room[0].id, str(room[0]), False, [], [], [], room=True)
        code = codes.parse(text)
        code = replace(code, addresses=await self.vet(code.addresses))
        inviter, terms = code.addresses[0].id, code.terms
        if inviter == self.own_id:
            raise InvalidInputError("that invite is this node's own; give it to someone else")
        plan = None if terms is None else await self.settling.plan(inviter, terms, load)
        pub = await self._present(code)
        notes = [] if plan is None else await self.settling.carry_out(plan)
        await self.dial_scheduler.remember((pub, *(one for one in code.addresses if one != pub)))
        await self._visit(pub, catch_up=self.guard.is_held(self.own_id))
        following = await self._follow(pub)
        if terms is None:
            return Joined(pub.id, str(pub), following, [], [], notes)
        await self.request([ids.log_key(pub.id, name) for name in terms.logs])
        await self._visit(pub, catch_up=True)
        named = await self.store.read(indexes.pubs_named_by, pub.id) if terms.is_private else {}
        relays = [
            str(Address(host, port, ids.public_key(relay)))
            for relay, (host, port) in named.items()
            if relay != pub.id and self.manager.objection(relay, is_chosen=False) is None
        ]
        return Joined(pub.id, str(pub), following, list(terms.logs), relays, notes)

    async def _visit(self, pub: PubAddress, *, catch_up: bool) -> None:
        for _ in range(TRIES_THROUGH_A_ROOM if isinstance(pub, TunnelAddress) else 1):
            with suppress(NetworkError):  # The invite is spent, and the dial is tried again.
                async with self.manager.connection_to((pub,)):
                    if catch_up:
                        await self.catch_up_with(pub.id)
                return

    async def _follow(self, pub: PubAddress) -> bool:
        """False if publishing is held. The pub's feed is then requested instead."""
        try:
            if contents := await self._unsaid(pub):
                await self.publisher.publish(contents)
        except PublishRefusedError:
            await self.request([pub.id])
            return False
        return True

    async def _present(self, code: Code) -> PubAddress:
        """Returns the address that answered, and only if the pub follows us."""
        caps = None if code.terms is None else code.terms.caps
        as_guest = {replace(one, seed=code.seed, caps=caps): one for one in code.addresses}
        async with self.manager.unmanaged_connection(tuple(as_guest)) as pub:
            assert isinstance(pub, SsbPeer) and isinstance(pub.address, PubAddress)
            pub.connection.start({}, {})
            await _ask_to_be_followed(pub.connection, pub.id, self.own_id)
            return as_guest[pub.address]

    async def _unsaid(self, pub: PubAddress) -> list[dict[str, Any]]:
        """Those of the two customary messages, a follow and the pub's address, that we lack."""
        own_id, contents = self.own_id, list[dict[str, Any]]()
        named = await self.store.read(indexes.pubs)
        if not self.graph.is_followed(pub.id):
            contents.append(
                {"type": "contact", "following": True, "autofollow": True, "contact": pub.id}
            )
        if not isinstance(pub, Address) or is_every_interface(pub.host):
            return contents
        if (pub.id, pub.host, pub.port, own_id) not in named:
            address = {"host": pub.host, "port": pub.port, "key": pub.id}
            contents.append({"type": "pub", "address": address})
        return contents


async def _ask_to_be_followed(connection: Connection, pub_id: str, own_id: str) -> None:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            answer = await connection.call(invites.USE, {"feed": own_id})
    except TimeoutError:
        raise NetworkError(f"the pub did not answer in {ANSWER_SECONDS:g} s; try again") from None
    except RemoteError as error:
        # A JavaScript pub takes the method away from a key that is used up.
        if str(error).endswith((invites.EXPIRED, muxrpc.unknown_method(invites.USE))):
            raise RemoteError(
                "the invite has expired, is used up or is unknown to the pub; ask for a new one"
            ) from None
        if not str(error).endswith(invites.ALREADY_FOLLOWING):
            raise
    else:
        if not invites.shows_follow(answer, pub_id, own_id):
            raise RemoteError(
                "that peer took the invite but does not show that it follows you, so it may be"
                " a room; ask for a pub's invite"
            )
