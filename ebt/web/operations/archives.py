"""Feeds in and out as they were signed: as NDJSON, and as pages of records."""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated, NamedTuple

from ebt_node.config.audience import Audience, output_mode
from ebt_node.node.maintenance import archive_export
from ebt_node.storage.feeds import record_pages, stream_holds
from ebt_node.storage.feeds.record_pages import PAGE_RECORDS, RecordPage
from ebt_node.web.operation import SOCKET_ONLY, Call, Feed, Needs, OnProgress, Upload, operation
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

MAX_PROBLEMS = 100


class Imported(NamedTuple):
    imported: int
    duplicates: int
    rejected: int
    # Damage hid a part of the file, which counts as one rejected record.
    uncounted: bool
    # The line and cause of the first rejections.
    problems: list[str]


@operation(
    "GET /api/export",
    Needs.READER,
    media_type="application/x-ndjson",
    role=Role.READ_ONLY,
    only_own=True,
)
async def export_archive(
    call: Call,
    feed: Annotated[list[Feed] | None, "By default, all that is held."] = None,
    on_progress: OnProgress = None,
) -> AsyncIterator[bytes]:
    """Feeds with their logs, as an archive."""
    store = call.services.opened.store
    authors = [call.feed_id(name) for name in feed or ()]
    heads = await archive_export.choose(store, authors)
    done, total = 0, sum(head.messages for head in heads.values())
    async for count, chunk in archive_export.chunks(store, heads):
        done += count
        if on_progress is not None:
            on_progress(done, max(done, total))
        yield chunk


@operation("GET /api/records", Needs.READER, role=Role.READ_ONLY, only_own=True)
async def records(
    call: Call,
    after: Annotated[str | None, "The cursor of the last page. By default, `start`."] = None,
    stream: Annotated[str | None, "Keep what follows `after` for the stream of this name."] = None,
    limit: Annotated[int, "About the most records.", Between(0, PAGE_RECORDS)] = PAGE_RECORDS,
) -> RecordPage:
    """A page of signed messages and blocks, in the order that they were stored."""
    opened = call.services.opened
    start, restarted = await opened.store.read(record_pages.resume, after)
    page = await opened.store.read(record_pages.page, start, restarted, limit)
    if stream is None or opened.home is None:
        return page
    kept = await asyncio.to_thread(stream_holds.place, opened.home, stream, start.arrival)
    return page._replace(kept=kept)


@operation(SOCKET_ONLY, Needs.READER, only_own=True)
async def check_archive_target(call: Call, file: str) -> int:
    """Refuse a path at which an archive would replace what cannot be made again.

    Returns the permissions that an archive of this node should have.
    """
    await archive_export.check_target(call.services.opened.store, Path(file))
    return output_mode(call.services.opened.home, Audience.of(call.services.present_config()))


@operation("POST /api/import", Needs.WRITER)
async def import_archive(
    call: Call,
    archive: Upload,
    on_rejected: Callable[[int, str], object] | None = None,
    on_progress: OnProgress = None,
) -> Imported:
    """Verify and store an archive or an SSB log. Every good message is kept."""
    problems: list[str] = []

    def rejected(line: int, cause: str) -> None:
        call.notice(problem := f"line {line}: {cause}")
        if len(problems) < MAX_PROBLEMS:
            problems.append(problem)
        if on_rejected is not None:
            on_rejected(line, cause)

    done = await call.node.import_archive(archive, on_rejected=rejected, on_progress=on_progress)
    return Imported(
        imported=done.imported,
        duplicates=done.duplicates,
        rejected=done.rejected,
        uncounted=done.uncounted,
        problems=problems,
    )
