"""Redeems an invite: asks the pub to follow us, and says what we then owe it."""

import asyncio
from dataclasses import dataclass, replace
from typing import Any

from ebt_node.errors import InvalidInputError, NetworkError, RemoteError
from ebt_node.netproto.interfaces import is_every_interface
from ebt_node.netproto.ssb import invites, muxrpc, transport
from ebt_node.netproto.ssb.address import Address
from ebt_node.node.parts import Parts
from ebt_node.storage.db import mentions
from ebt_node.storage.db.indexes import FOLLOW

ANSWER_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Joined:
    # The pub, which now follows this node.
    id: str
    address: str
    # False while publishing is held. Use the same code again later: that costs no use.
    following: bool


async def present(parts: Parts, pub: Address, seed: bytes) -> None:
    """Returns only if the pub follows us."""
    if pub.id == parts.identity.id:
        raise InvalidInputError("that invite is this node's own; give it to someone else")
    if (reason := parts.connections.objection(pub.id)) is not None:
        raise NetworkError(f"will not connect to {pub.id}: {reason}")
    key, caps, limits = parts.identity.signing_key, parts.connections.caps, parts.config.limits
    connection = await transport.dial(replace(pub, seed=seed), key, caps, limits)
    connection.start({}, {})
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            answer = await connection.call(invites.USE, {"feed": parts.identity.id})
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
        if not invites.shows_follow(answer, pub.id, parts.identity.id):
            raise RemoteError(
                "that peer took the invite but does not show that it follows you, so it may be"
                " a room; ask for a pub's invite"
            )
    finally:
        connection.close()
        await connection.wait_closed()


async def unsaid(parts: Parts, pub: Address) -> list[dict[str, Any]]:
    """Those of the two customary messages, a follow and the pub's address, that we still lack."""
    own_id, contents = parts.identity.id, list[dict[str, Any]]()
    named = await parts.store.read(mentions.pubs)
    if parts.ledger.interests.graph.edges.get(own_id, {}).get(pub.id) != FOLLOW:
        contents += [{"type": "contact", "following": True, "autofollow": True, "contact": pub.id}]
    if not is_every_interface(pub.host) and (pub.id, pub.host, pub.port, own_id) not in named:
        contents += [
            {"type": "pub", "address": {"host": pub.host, "port": pub.port, "key": pub.id}}
        ]
    return contents
