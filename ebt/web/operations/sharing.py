"""The logs held, and who may read the own ones."""

from typing import Annotated

from ebt_node.node.logs.listing import LogInfo
from ebt_node.web.operation import Call, Feed, Force, Needs, operation
from ebt_node.web.roles import Role

OwnLog = Annotated[str, "The name of one of this identity's logs."]


@operation("POST /api/share", Needs.WRITER)
async def share(
    call: Call,
    log: OwnLog,
    feeds: list[Feed],
    from_now: Annotated[bool, "Leave the entries so far closed to them."] = False,
    force: Force = False,
) -> None:
    """Let feeds read a private log. It need not exist yet."""
    await call.node.share(log, *feeds, from_now=from_now, force=force)


@operation("POST /api/unshare", Needs.WRITER)
async def unshare(call: Call, log: OwnLog, feeds: list[Feed], force: Force = False) -> None:
    """Close a private log's later entries to feeds."""
    await call.node.unshare(log, *feeds, force=force)


@operation("GET /api/logs", Needs.READER, role=Role.READ_ONLY)
async def logs(
    call: Call, feed: Annotated[Feed | None, "By default, those of every author."] = None
) -> list[LogInfo]:
    """The logs held, with the readers and the receipts of the own ones."""
    return await call.node.logs(feed)
