"""Takes over a JavaScript SSB installation's folder. Nothing here writes to it."""

import asyncio
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ebt_node.errors import InvalidInputError
from ebt_node.node.feeds.importing import Import, ImportResult
from ebt_node.node.parts import Parts
from ebt_node.node.pub.blobs.shelf import Shelf
from ebt_node.storage import ssb_logs
from ebt_node.storage.blobs import BlobFolder
from ebt_node.storage.holds import Hold
from ebt_node.storage.home import Home
from ebt_node.storage.identity import read_secret
from ebt_node.storage.textfiles import read_text

# An installation that has migrated to ssb-db2 may have both.
LOGS = ("flume/log.offset", "db2/log.bipf")


@dataclass(frozen=True, slots=True)
class MoveResult:
    id: str
    # Messages.
    imported: int
    duplicates: int
    # Records of the logs: damaged or unable to follow damage, and erased by the old program.
    rejected: int
    deleted: int
    blobs: int
    blobs_rejected: int
    # Publishing waits for a peer to confirm that the own feed is whole.
    held: bool
    # What the operator still has to see to, a sentence each.
    notes: list[str]


def check_folder(folder: str | os.PathLike[str], home: Home | None) -> Path:
    """The folder's full path. Call this before a home is opened, since that writes to the home."""
    try:
        path = Path(folder).expanduser().resolve()
        is_ssb = (path / "secret").is_file()
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(
            f"cannot read {folder}: {cause}; check its path and owner"
        ) from None
    if not is_ssb:
        raise InvalidInputError(f"{path} has no file named secret; give the folder, such as ~/.ssb")
    if home is not None and home.path.resolve().is_relative_to(path):
        raise InvalidInputError(f"the home lies in {path}, which must stay as it is; use another")
    return path


class Move:
    def __init__(
        self,
        parts: Parts,
        shelf: Shelf,
        on_problem: Callable[[str], object] | None,
        on_progress: Callable[[int, int], object] | None,
    ) -> None:
        self._parts = parts
        self._shelf = shelf
        self._on_problem = on_problem or (lambda _: None)
        self._on_progress = on_progress or (lambda *_: None)

    async def run(self, folder: Path) -> MoveResult:
        parts, own_id = self._parts, self._parts.identity.id
        if (owner := read_secret(folder / "secret").id) != own_id:
            raise InvalidInputError(
                f"{folder} belongs to {owner}, and this home to {own_id}; move into a new home"
            )
        parts.safeguard.place(own_id, Hold.BEHIND)
        logs = [folder / name for name in LOGS if os.path.lexists(folder / name)]
        results = [await self._import(folder, path) for path in logs]
        deleted = [await asyncio.to_thread(ssb_logs.count_deleted, path) for path in logs]
        blobs, blobs_rejected = await self._copy_blobs(folder)
        notes = [] if logs else [f"it has no {' or '.join(LOGS)}, so peers must supply the feeds"]
        if sum(deleted):
            notes.append(f"{sum(deleted)} records had been deleted; peers may still have them")
        return MoveResult(
            id=own_id,
            imported=sum(result.imported for result in results),
            duplicates=sum(result.duplicates for result in results),
            rejected=sum(result.rejected for result in results),
            deleted=sum(deleted),
            blobs=blobs,
            blobs_rejected=blobs_rejected,
            held=own_id in parts.safeguard.held,
            notes=notes + _config_notes(folder / "config", parts.config.caps),
        )

    async def _import(self, folder: Path, path: Path) -> ImportResult:
        def on_rejected(number: int, cause: str) -> None:
            self._on_problem(f"{path.relative_to(folder)}, record {number}: {cause}")

        return await Import(self._parts, on_rejected, self._on_progress).run(path)

    async def _copy_blobs(self, folder: Path) -> tuple[int, int]:
        """They are the operator's own, so the budget does not stop them."""
        files = await asyncio.to_thread(lambda: list(BlobFolder(folder / "blobs").files()))
        rejected, read = 0, partial(_read_blob, limit=self._shelf.settings.max_blob_bytes)
        await self._shelf.load()
        for done, (digest, path) in enumerate(files, start=1):
            if digest not in self._shelf.sizes:
                data = await asyncio.to_thread(read, path, digest)
                if isinstance(data, bytes):
                    await self._shelf.put(digest, data)
                else:
                    rejected += 1
                    self._on_problem(f"{path.relative_to(folder)}: {data}")
            self._on_progress(done, len(files))
        return len(files) - rejected, rejected


def _read_blob(path: Path, digest: bytes, limit: int) -> bytes | str:
    """The blob, or why it is not taken."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if len(data) > limit:
        return f"larger than {limit} bytes; raise pub.max_blob_bytes and move in again"
    return data if hashlib.sha256(data).digest() == digest else "damaged: its hash is not its name"


def _config_notes(path: Path, own_caps: str) -> list[str]:
    """A network's key may be a secret, so it is not quoted."""
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return []
    notes = []
    match config:
        case {"caps": {"shs": str(caps)}} if caps != own_caps:
            notes.append(f"it ran on another network; copy caps.shs of {path} to the setting caps")
    match config:
        case {"caps": {"sign": str()}}:
            notes.append("its network signs with caps.sign, which this node cannot verify")
    return notes
