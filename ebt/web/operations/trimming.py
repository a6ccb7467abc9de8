"""Dropping the start of an own log."""

from typing import Annotated

from ebt_node.node.logs.own_trims import Trimmed
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.web.operation import Call, Needs, operation
from ebt_node.web.operations.sharing import OwnLog
from ebt_node.web.schema import Between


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
