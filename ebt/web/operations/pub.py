"""Invites, and other pubs."""

from typing import Annotated, NamedTuple

from ebt_node.netproto.interfaces import limited_reach
from ebt_node.netproto.ssb.room_address import PubAddress, TunnelAddress
from ebt_node.node.discovery.pubs import KnownPub
from ebt_node.node.invites import codes
from ebt_node.node.invites.host import DEFAULT_INVITE_DAYS, MAX_INVITE_DAYS, MAX_INVITE_USES
from ebt_node.node.invites.redeem import Joined
from ebt_node.storage.network.invites import Invite
from ebt_node.web.operation import Call, Needs, operation
from ebt_node.web.operations.sharing import say_if_misnamed
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between


class Code(NamedTuple):
    invite: str
    # The same invite for other SSB programs, which must be given a private network's key apart.
    classic: str


@operation("POST /api/invites", Needs.SERVER)
async def create_invite(
    call: Call,
    uses: Annotated[int, "How many people may use it.", Between(1, MAX_INVITE_USES)] = 1,
    days: Annotated[
        float, "How long it lasts. 0 is for ever.", Between(0, MAX_INVITE_DAYS)
    ] = DEFAULT_INVITE_DAYS,
    note: Annotated[str | None, "A reminder for the operator. It is never published."] = None,
    share: Annotated[list[str] | None, "Own logs that whoever uses it may read."] = None,
) -> Code:
    """Make an invite code. It is a secret, and is shown only this once."""
    code = await call.node.create_invite(uses, days=days or None, note=note, share=share or ())
    for name in share or ():
        await say_if_misnamed(call, name)
    reaches = [_limited_reach(address) for address in codes.parse(code).addresses]
    if all(reaches):
        call.notice(
            f"Note: this code works only {reaches[0]}; for more, serve with --external HOST,"
            " or connect to a room."
        )
    if refusal := call.services.guard.refusal(call.node.id):
        call.notice(f"Note: nobody can use it while publishing is held: {refusal}")
    return Code(str(code), code.classic)


def _limited_reach(address: PubAddress) -> str | None:
    if isinstance(address, TunnelAddress):
        return limited_reach(address.room.place.host) if address.room else None
    return limited_reach(address.host)


@operation("GET /api/invites", Needs.READER, only_own=True)
async def invites(call: Call) -> list[Invite]:
    """The invites given out, oldest first, without their codes."""
    return await call.node.invites()


@operation("POST /api/invites/revoke", Needs.WRITER)
async def revoke_invite(call: Call, invite: Annotated[str, "Its id or its code."]) -> None:
    """Close an invite. Whoever has used it stays followed."""
    await call.node.revoke_invite(invite)


@operation("POST /api/invites/use", Needs.WRITER)
async def use_invite(call: Call, invite: Annotated[str, "The code."]) -> Joined:
    """Have a pub follow this node, follow it in turn, and stay connected to it.

    A room's invite makes the node attend that room.
    """
    return await call.node.use_invite(invite)


@operation("GET /api/pubs", Needs.READER, role=Role.READ_ONLY)
async def pubs(call: Call) -> list[KnownPub]:
    """The addresses that the feeds fetched give in `pub` messages, nearest first."""
    return await call.node.pubs()
