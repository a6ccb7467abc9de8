"""Archives that this process writes and reads, for a node that runs in another."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import IO, cast

from ebt_node.client.client import Client
from ebt_node.errors import InvalidInputError
from ebt_node.node.arguments import FilePath, path_of
from ebt_node.node.maintenance.archive_export import writer
from ebt_node.node.maintenance.archive_import import ImportResult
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

    async def mode_of(path: Path) -> int:
        return await client.call(archives.check_archive_target, os.path.realpath(path))

    target = cast(IO[bytes], output) if hasattr(output, "write") else path_of(output)
    chunks = client.stream(archives.export_archive, list(feeds), advance)
    async with writer(target, mode_of) as write, aclosing(chunks):
        async for chunk in chunks:
            await write(chunk)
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
