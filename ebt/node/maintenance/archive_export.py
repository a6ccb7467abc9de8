"""Writes feeds out as an archive."""

import asyncio
import gzip
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO, NoReturn, cast

from ebt_node.config import audience
from ebt_node.config.audience import Audience
from ebt_node.errors import InvalidInputError, NotFoundError, StorageError
from ebt_node.node.arguments import OnProgress
from ebt_node.node.home import OpenHome
from ebt_node.node.maintenance import worker
from ebt_node.storage.archive import ndjson
from ebt_node.storage.archive.outputs import Kind, check_output, writing_to
from ebt_node.storage.db.store import Store, to_the_end
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.records import EMPTY, Head
from ebt_node.storage.progress import ReportProgress

PAGE_RECORDS = 1000
GZIP_LEVEL = 6


async def export(
    opened: OpenHome,
    present: Audience,
    output: Path | IO[bytes],
    authors: Sequence[str],
    on_progress: OnProgress,
) -> int:
    """Write feeds as NDJSON, and return how many messages. A file is as closed as the node is."""
    store = opened.store
    heads = await choose(store, authors)
    done, total = 0, sum(head.messages for head in heads.values())

    async def mode_of(path: Path) -> int:
        await check_target(store, path)
        return audience.output_mode(opened.home, present)

    async with writer(output, mode_of) as write:
        async for count, chunk in chunks(store, heads):
            await write(chunk)
            done += count
            if on_progress is not None:
                on_progress(done, max(done, total))
    return done


@asynccontextmanager
async def writer(
    output: Path | IO[bytes], mode_of: Callable[[Path], Awaitable[int]]
) -> AsyncIterator[Callable[[bytes], Awaitable[object]]]:
    """Gives a function that writes. `mode_of` refuses a path, or gives its file's permissions."""
    try:
        with ExitStack() as stack:
            if isinstance(output, Path):
                file = stack.enter_context(writing_to(output, await mode_of(output)))
                if output.suffix == ".gz":
                    zipped = gzip.GzipFile("", "wb", GZIP_LEVEL, file)
                    file = cast(IO[bytes], stack.enter_context(zipped))
                # Our own file must not be closed under a write, even on cancellation.
                yield lambda chunk: to_the_end(asyncio.to_thread(file.write, chunk))
            else:  # A caller's pipe may never take the chunk, so that write is not waited for.
                yield lambda chunk: asyncio.to_thread(output.write, chunk)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write the archive: {error.strerror or error}") from None


async def check_target(store: Store, path: Path) -> None:
    """An archive may replace another only if the node could write all of that one again."""
    if not await worker.run(lambda _: check_output(path, may_replace=Kind.ARCHIVE)):
        return
    heads, windows = await store.read(reading.heads), await store.read(reading.requests)

    def refuse(feed: str, sequence: int) -> NoReturn:
        raise InvalidInputError(
            f"{path} holds message {sequence} of {feed}, which this node lacks;"
            " use another name, or delete it first"
        )

    def read_ends(tick: ReportProgress) -> dict[str, tuple[int, bytes]]:
        """Where each feed's last record starts in that archive, and its hash."""
        ends: dict[str, tuple[int, bytes]] = {}
        for found in ndjson.read_archive(path.absolute()):
            tick(0, 1)
            if isinstance(found, ndjson.Found):
                head = heads.get(found.feed, EMPTY)
                # A window moves on, so of such a log only the loss of its start counts.
                is_passed = found.first > 1 and windows.get(found.feed)
                if found.first > head.sequence or (found.first < head.first and not is_passed):
                    refuse(found.feed, found.first)
                if found.first >= max(head.first, ends.get(found.feed, (0,))[0]):
                    ends[found.feed] = found.first, sha256(found.body).digest()
        return ends

    def check_branches(db: sqlite3.Connection, ends: dict[str, tuple[int, bytes]]) -> None:
        for feed, (first, digest) in ends.items():
            stored = next(reading.in_order(db, feed, first), None)
            if stored is None or (stored.first <= first and sha256(stored.body).digest() != digest):
                refuse(feed, first)

    await store.read(check_branches, await worker.run(read_ends))


async def choose(store: Store, authors: Sequence[str]) -> dict[str, Head]:
    """The feeds and logs of these authors; with none named, all."""
    return await (store.read(_heads_of, authors) if authors else store.read(reading.heads))


def _heads_of(db: sqlite3.Connection, authors: Sequence[str]) -> dict[str, Head]:
    heads: dict[str, Head] = {}
    for author in authors:
        if not (its_own := reading.heads_of(db, author)):
            raise NotFoundError(f"nothing of {author} is held; see `ebt-node clock` for what is")
        heads |= its_own
    return heads


async def chunks(store: Store, heads: dict[str, Head]) -> AsyncIterator[tuple[int, bytes]]:
    """Whole lines, with how many messages they hold. What arrives meanwhile is left out."""
    pending = [(feed, head.first, head.sequence) for feed, head in reversed(heads.items())]
    while pending:
        yield await store.read(_next_chunk, pending)


def _next_chunk(db: sqlite3.Connection, pending: list[tuple[str, int, int]]) -> tuple[int, bytes]:
    count, lines = 0, bytearray()
    while pending and len(lines) < reading.PAGE_BYTES:
        feed, start, end = pending.pop()
        page = [s for s in reading.page(db, feed, start, PAGE_RECORDS) if s.last <= end]
        for stored in page:
            lines += ndjson.stored_line(stored)
            count += stored.last - stored.first + 1
        if page and page[-1].last < end:
            pending.append((feed, page[-1].last + 1, end))
    return count, bytes(lines)
