"""Feeds in and out as files."""

from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

from ebt_node.node.api.base import Base, FilePath, path_of
from ebt_node.node.maintenance import archive_export, archive_import
from ebt_node.node.maintenance.archive_import import ImportResult


class Archives(Base):
    async def export_archive(
        self,
        output: FilePath | IO[bytes],
        *feeds: str,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> int:
        """Write feeds with their logs, or all that is held, as NDJSON. Returns how many messages.

        A file appears whole or not at all, and is compressed if its name ends in `.gz`. It
        replaces nothing that could not be made again, such as an archive that holds more.
        """
        authors = [self._feed_key(feed) for feed in feeds]
        parts, target = self._parts, output if hasattr(output, "write") else path_of(output)
        return await self._errands.run(
            archive_export.export(parts, cast(Path | IO[bytes], target), authors, on_progress)
        )

    async def import_archive(
        self,
        source: FilePath | IO[bytes],
        *,
        on_rejected: Callable[[int, str], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> ImportResult:
        """Verify and store an archive or an SSB log, in whatever order its messages come.

        Every good message is kept. `on_rejected` gets the line and the cause of each other one.
        `on_progress` gets the records done and their total, which grows as the file is read.
        """
        return await archive_import.Import(self._writer, on_rejected, on_progress).run(source)
