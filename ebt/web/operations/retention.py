"""The rules by which own logs are trimmed."""

from typing import Annotated

from ebt_node.node.logs.retention import Retained
from ebt_node.web.operation import Call, Feed, Needs, operation
from ebt_node.web.operations.sharing import OwnLog, say_if_misnamed


@operation("POST /api/retain", Needs.WRITER)
async def retain(
    call: Call,
    log: OwnLog,
    until_held_by: Annotated[list[Feed] | None, "Keep an entry until each has signed."] = None,
    entries: Annotated[int | None, "Keep at least so many of the last entries."] = None,
    days: Annotated[float | None, "Keep an entry for at least so many days."] = None,
    all: Annotated[bool, "Keep every entry, as with no condition."] = False,
) -> Retained:
    """Set a log's rule: its entries are trimmed once all the conditions allow it."""
    retained = await call.node.retain(
        log, until_held_by=until_held_by or (), entries=entries, days=days, all=all
    )
    await say_if_misnamed(call, log)
    return retained
