"""Checking, explaining and mending what the node holds."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from tempfile import gettempdir
from typing import Annotated, Any

from ebt_node.node.feeds.forks import Fork
from ebt_node.node.maintenance.backups import Backup
from ebt_node.node.maintenance.eviction import Forgotten
from ebt_node.node.maintenance.explain import Explanation
from ebt_node.node.maintenance.verify import Verification
from ebt_node.storage.db import database
from ebt_node.storage.files.atomic_write import temp_file_beside
from ebt_node.web.operation import BODY, SOCKET_ONLY, Call, Feed, Log, Needs, OnProgress, operation
from ebt_node.web.roles import Role

CHUNK_BYTES = 256 << 10


@operation("GET /api/explain", Needs.READER, role=Role.DASHBOARD)
async def explain(call: Call, feed: Feed, log: Log = None) -> Explanation:
    """Why a feed is, or is not, arriving, with a reason for each peer."""
    return await call.node.explain(feed, log=log)


@operation("GET /api/forks", Needs.READER, role=Role.DASHBOARD, only_own=True)
async def forks(call: Call) -> list[Fork]:
    """The feeds whose author has signed two histories, each with the proof."""
    return await call.node.forks()


@operation("POST /api/forks/check", Needs.READER)
async def check_fork(call: Call, fork: Annotated[dict[str, Any], BODY]) -> Fork:
    """Verify a fork's proof from scratch. Nothing is stored."""
    return Fork.check(fork)


@operation("POST /api/verify", Needs.SERVER)
async def verify(
    call: Call,
    repair: Annotated[bool, "Drop what is damaged, and fetch it again."] = False,
    on_progress: OnProgress = None,
) -> Verification:
    """Check every checksum, signature, chain, head and index of the store, and every blob."""
    return await call.node.verify(repair=repair, on_progress=on_progress)


@operation(SOCKET_ONLY, Needs.READER, only_own=True)
async def backup(call: Call, file: str, on_progress: OnProgress = None) -> Backup:
    """Copy the store, the blobs and the settings to a file. The secret is not in it."""
    return await call.node.backup(file, on_progress=on_progress)


@operation("GET /api/backup", Needs.READER, media_type="application/vnd.sqlite3")
async def download_backup(call: Call) -> AsyncIterator[bytes]:
    """The store, the blobs and the settings, as `ebt-node restore` takes them, but no secret."""
    home = call.services.opened.home
    folder = home.path if home else Path(gettempdir())
    with database.storage_errors(folder), temp_file_beside(folder / "backup") as path:
        await call.node.backup(path)
        with path.open("rb") as file:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk


@operation("POST /api/forget", Needs.WRITER)
async def forget(call: Call, feed: Feed, log: Log = None) -> Forgotten:
    """Delete a feed with its logs, or one log, and free the space."""
    return await call.node.forget(feed, log=log)
