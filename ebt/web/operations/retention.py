"""Dropping the start of an own log, by a rule or at once."""

from typing import Annotated

from ebt_node.node.logs.own_trims import Trimmed
from ebt_node.node.logs.retention import Retained
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.web.operation import Call, Feed, Needs, OwnLog, operation
from ebt_node.web.operations.sharing import say_if_misnamed
from ebt_node.web.schema import Between


@operation("POST /api/retain", Needs.WRITER)
async def retain(
    call: Call,
    log: OwnLog,
    until_held_by: Annotated[list[Feed] | None, "Keep an entry until each has signed."] = None,
    entries: Annotated[int | None, "Keep at least so many of the last entries."] = None,
    days: Annotated[float | None, "Keep an entry for at least so many days."] = None,
    all: Annotated[bool, "End the rule, and keep every entry."] = False,
) -> Retained:
    """Set a log's rule: its entries are trimmed once all the conditions allow it."""
    retained = await call.node.retain(
        log, until_held_by=until_held_by or (), entries=entries, days=days, all=all
    )
    await say_if_misnamed(call, log)
    return retained


@operation("POST /api/trim", Needs.WRITER)
async def trim(
    call: Call,
    log: OwnLog,
    before: Annotated[int, "The first sequence that must stay.", Between(1, MAX_SEQUENCE)],
    everywhere: Annotated[bool, "Ask every replica to drop those entries too."] = False,
    force: Annotated[bool, "Drop the only copy; with `everywhere`, sign despite a hold."] = False,
) -> Trimmed:
    """Drop the blocks of an own log that lie before a sequence, and free the space."""
    return await call.node.trim(log, before=before, everywhere=everywhere, force=force)
