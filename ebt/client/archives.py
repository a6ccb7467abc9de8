"""Archives that this process writes and reads, for a node that runs in another."""

import asyncio
import gzip
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing
from typing import IO, cast

from ebt_node.client.client import Client
from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.node.arguments import FilePath, path_of
from ebt_node.node.maintenance.archive_export import GZIP_LEVEL
from ebt_node.node.maintenance.archive_import import ImportResult
from ebt_node.storage.archive.outputs import writing_to
from ebt_node.storage.db.store import to_the_end
from ebt_node.storage.files.locks import refuse_open_store
from ebt_node.web.operation import OnProgress
from ebt_node.web.operations import archives


async def export_to(
    client: Client, output: FilePath | IO[bytes], feeds: Sequence[str], on_progress: OnProgress
) -> int:
    exported = 0

    def advance(done: int, total: int) -> None:
        nonlocal exported
        exported = done
        if on_progress is not None:
            on_progress(done, total)

    chunks = client.stream(archives.export_archive, list(feeds), advance)
    try:
        with ExitStack() as stack:
            file = await _open_output(client, output, stack)
            async with aclosing(chunks):
                async for chunk in chunks:
                    writing = asyncio.to_thread(file.write, chunk)
                    # On cancellation, wait for a write to our own temporary file before it is
                    # closed. The caller's file may be a pipe that never drains, so leave that.
                    await (writing if file is output else to_the_end(writing))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write the archive: {error.strerror or error}") from None
    return exported


async def import_from(
    client: Client,
    source: FilePath | IO[bytes],
    on_rejected: Callable[[int, str], object] | None,
    on_progress: OnProgress,
) -> ImportResult:
    with ExitStack() as stack:
        file = _open_input(source, stack)
        done = await client.call(archives.import_archive, file, on_rejected, on_progress)
    return ImportResult(done.imported, done.duplicates, done.rejected, done.uncounted)


async def _open_output(client: Client, output: FilePath | IO[bytes], stack: ExitStack) -> IO[bytes]:
    if hasattr(output, "write"):
        return cast(IO[bytes], output)
    path = path_of(output)
    mode = await client.call(archives.check_archive_target, os.path.realpath(path))
    file = stack.enter_context(writing_to(path, mode))
    if path.suffix == ".gz":
        return cast(IO[bytes], stack.enter_context(gzip.GzipFile("", "wb", GZIP_LEVEL, file)))
    return file


def _open_input(source: FilePath | IO[bytes], stack: ExitStack) -> IO[bytes]:
    if hasattr(source, "read"):
        return cast(IO[bytes], source)
    if source == "-":
        return sys.stdin.buffer
    refuse_open_store(path := path_of(source))
    try:
        return stack.enter_context(path.open("rb", buffering=0))
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}; check the path") from None
