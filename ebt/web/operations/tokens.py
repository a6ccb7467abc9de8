"""More tokens for the HTTP API. None can make another, which would outlive its own revocation."""

from typing import Annotated, NamedTuple

from ebt_node.node.tokens import Token
from ebt_node.web.operation import Call, Needs, operation
from ebt_node.web.roles import Role


class NewToken(NamedTuple):
    token: str


@operation("POST /api/tokens", Needs.WRITER, role=Role.OWNER, only_own=True)
async def create_token(
    call: Call,
    read_only: Annotated[bool, "It may read feeds and logs, and change nothing."] = False,
    note: Annotated[str | None, "A reminder of who has it."] = None,
) -> NewToken:
    """Make a token. It is a secret, and is shown only this once."""
    return NewToken(await call.node.create_token(read_only=read_only, note=note))


@operation("GET /api/tokens", Needs.READER, role=Role.OWNER, only_own=True)
async def tokens(call: Call) -> list[Token]:
    """The tokens that were made and not revoked, oldest first, without their secrets."""
    return await call.node.tokens()


@operation("POST /api/tokens/revoke", Needs.WRITER, role=Role.OWNER, only_own=True)
async def revoke_token(call: Call, token: Annotated[str, "Its id, or the token itself."]) -> None:
    """End a token, and every request and WebSocket that is open under it."""
    await call.node.revoke_token(token)
