"""The logs held, and who may read the own ones."""

import sqlite3
from typing import Annotated

from ebt_node.node.logs.listing import LogInfo
from ebt_node.storage.feeds import readers, reading
from ebt_node.storage.keys import ids
from ebt_node.web.operation import Call, Feed, Force, Needs, OwnLog, operation
from ebt_node.web.roles import Role


@operation("POST /api/share", Needs.WRITER, only_own=True)
async def share(
    call: Call,
    log: OwnLog,
    feeds: list[Feed],
    from_now: Annotated[bool, "Leave the entries so far closed to them."] = False,
    force: Force = False,
) -> None:
    """Let feeds read a private log. It need not exist yet."""
    await call.node.share(log, *feeds, from_now=from_now, force=force)
    await say_if_misnamed(call, log)


@operation("POST /api/unshare", Needs.WRITER, only_own=True)
async def unshare(call: Call, log: OwnLog, feeds: list[Feed], force: Force = False) -> None:
    """Close a private log's later entries to feeds."""
    key, given = ids.log_key(call.node.id, log), set(map(call.feed_id, feeds))
    strangers = await call.services.opened.store.read(_non_readers, key, given)
    await call.node.unshare(log, *feeds, force=force)
    if strangers:
        more = f" and {len(strangers) - 1:,} more" * (len(strangers) > 1)
        call.notice(
            f"Note: the log was not shared with {strangers[0]}{more};"
            " `ebt-node logs` lists its readers."
        )


@operation("GET /api/logs", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def logs(
    call: Call, feed: Annotated[Feed | None, "By default, those of every author."] = None
) -> list[LogInfo]:
    """The logs held, with the readers and the receipts of the own ones."""
    return await call.node.logs(feed)


async def say_if_misnamed(call: Call, name: str) -> None:
    """A log need not exist yet, so a pattern, or a reader in the log's place, is no error."""
    if "*" in name or ids.is_feed_id(name):
        log = ids.log_key(call.node.id, name)
        if not (await call.services.opened.store.read(reading.head, log)).sequence:
            call.notice(f"Note: {name!r} is taken as one log's exact name; it has no entries yet.")


def _non_readers(db: sqlite3.Connection, log: str, feeds: set[str]) -> list[str]:
    """Empty for a log that is not known yet, whose readers the setting `readers` names."""
    is_known = readers.own_log(db, log) is not None
    return sorted(feeds.difference(readers.of_log(db, log))) if is_known else []
