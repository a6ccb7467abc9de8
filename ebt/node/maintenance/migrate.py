"""Takes over a JavaScript SSB installation's folder. Nothing here writes to it."""

import asyncio
import hashlib
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ebt_node.config import config_file
from ebt_node.config.loading import load_config
from ebt_node.config.settings import (
    DEFAULT_PORT,
    Config,
)
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_caps
from ebt_node.node.arguments import FilePath, OnProgress
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.home import OpenHome, locked
from ebt_node.node.maintenance.archive_import import ImportResult, NewImport
from ebt_node.node.maintenance.ssb_config import AccessSettings, read_access_settings
from ebt_node.storage.archive.ssb_logs import Skipped
from ebt_node.storage.blobs.blob_files import BlobFolder
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.feeds.publish_locks import HoldReason
from ebt_node.storage.files.home import Home
from ebt_node.storage.files.locks import refuse_open_store
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import read_secret

# An installation that has migrated to ssb-db2 may have both.
LOGS = ("flume/log.offset", "db2/log.bipf")
LOCAL_LISTEN = f"127.0.0.1:{DEFAULT_PORT}"


@dataclass(frozen=True, slots=True)
class MoveResult:
    """What came in from another program's folder."""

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
    # Damage hid a part of a log. It counts as one rejected record, whatever it held.
    uncounted: bool = False


def check_folder(folder: str | os.PathLike[str], home: Home | None) -> Path:
    """The folder's full path. Call this before a home is opened, since that writes to the home."""
    try:
        path = Path(folder).expanduser().resolve()
        is_ssb = (path / "secret").is_file()
        is_other = (path / "config.toml").exists() or (path / "secret.toml").exists()
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(
            f"cannot read {folder}: {cause}; check its path and owner"
        ) from None
    if is_other:
        raise InvalidInputError(
            f"{path} is not the folder of a JavaScript program, so its network is unknown;"
            " set caps in the home's config.toml, and take the key with `init --secret FILE`"
        )
    if not is_ssb:
        raise InvalidInputError(f"{path} has no file named secret; give the folder, such as ~/.ssb")
    if home is not None and home.path.resolve().is_relative_to(path):
        raise InvalidInputError(f"the home lies in {path}, which must stay as it is; use another")
    return path


async def prepare(folder: Path, home: Home, caps: str | None, wait: float) -> None:
    """Close a home as the folder was closed, before the secret lands in it."""
    read_secret(folder / "secret")
    access = read_access_settings(folder)
    if os.path.lexists(home.secret):
        return  # `Migration` judges it, by the settings with which its node runs.
    is_new = not os.path.lexists(home.store) and not load_config(home.config, {}).on_private_network
    if is_new and caps is None and access.caps is not None:
        caps = ids.to_base64(access.caps)
    settings = load_config(home.config, {"caps": caps})
    _check_network(access, settings, folder)
    async with locked(home, wait):
        if not os.path.lexists(home.secret):
            _keep_closed(home, access, settings)


def _check_network(access: AccessSettings, settings: Config, folder: Path) -> None:
    if access.caps not in (None, parse_caps(settings.caps)):
        raise InvalidInputError(
            f"nothing was moved, because {folder} is on another network than this node;"
            " run `move-in` on a new home, or set caps to the folder's caps.shs"
        )


def _keep_closed(home: Home, access: AccessSettings, settings: Config) -> None:
    """An argument or a variable lasts for one run, so what closes the home goes in its file."""
    stored, values = tomllib.loads(config_file.read(home.config)), dict[str, object]()
    if settings.on_private_network:
        if "caps" not in stored:
            values["caps"] = settings.caps
        elif parse_caps(stored["caps"]) != parse_caps(settings.caps):
            raise InvalidInputError(
                f"nothing was moved, because {home.config} names another network; use a new home"
            )
    if access.refuses_strangers and stored.keys().isdisjoint(("allow", "members_of")):
        values["allow"] = settings.allow or ()
    if access.is_local and "listen" not in stored:
        values["listen"] = LOCAL_LISTEN
    if values:
        config_file.update(home.config, values)


class Migration:
    """One move of another program's folder into a running node."""

    def __init__(
        self,
        opened: OpenHome,
        guard: ForkGuard,
        blobs: BlobStore,
        new_import: NewImport,
        config: Config,
        on_problem: Callable[[str], object] | None,
        on_progress: OnProgress,
    ) -> None:
        self._opened = opened
        self._guard = guard
        self._blobs = blobs
        self._new_import = new_import
        self._config = config
        self._on_problem = on_problem or (lambda _: None)
        self._on_progress = on_progress or (lambda *_: None)
        self._skipped = Skipped()

    async def run(self, given: FilePath) -> MoveResult:
        home, own_id = self._opened.home, self._opened.identity.id
        folder = await asyncio.to_thread(check_folder, given, home)
        if (owner := read_secret(folder / "secret").id) != own_id:
            raise InvalidInputError(
                f"{folder} belongs to {owner}, and this home to {own_id}; move into a new home"
            )
        access = await asyncio.to_thread(read_access_settings, folder)
        _check_network(access, self._config, folder)
        if access.refuses_strangers and not self._config.refuses_strangers:
            raise InvalidInputError(
                f"nothing was moved, because {folder} refused strangers and this node admits them;"
                " run `move-in` on a new home, or list the peers in the setting allow"
            )
        if home is not None:
            await asyncio.to_thread(_keep_closed, home, access, self._config)
        self._guard.place(own_id, HoldReason.BEHIND)
        logs = [folder / name for name in LOGS if os.path.lexists(folder / name)]
        results = [await self._import(folder, path) for path in logs]
        blobs, blobs_rejected = await self._copy_blobs(folder)
        return MoveResult(
            id=own_id,
            imported=sum(result.imported for result in results),
            duplicates=sum(result.duplicates for result in results),
            rejected=sum(result.rejected for result in results),
            deleted=self._skipped.deleted,
            blobs=blobs,
            blobs_rejected=blobs_rejected,
            held=self._guard.is_held(own_id),
            notes=self._notes(access, has_logs=bool(logs)),
            uncounted=any(result.uncounted for result in results),
        )

    def _notes(self, access: AccessSettings, *, has_logs: bool) -> list[str]:
        deleted, others = self._skipped.deleted, self._skipped.other_formats
        notes = (
            (not has_logs, f"it has no {' or '.join(LOGS)}, so peers must supply the feeds"),
            (deleted, f"{deleted} records had been deleted; peers may still have them"),
            (others, f"{others} records are of feeds that are not classic, and were left"),
            (access.caps not in (None, MAIN_NETWORK), "it stays on its own network, by `caps`"),
            (access.refuses_strangers, "it refused strangers, so only peers in `allow` get in"),
            (access.is_local, "it was closed to other machines; change `listen` to admit them"),
        )
        return [note for applies, note in notes if applies]

    async def _import(self, folder: Path, path: Path) -> ImportResult:
        def on_rejected(number: int, cause: str) -> None:
            self._on_problem(f"{path.relative_to(folder)}, record {number}: {cause}")

        try:
            importing = self._new_import(on_rejected, self._on_progress)
            return await importing.run(path, self._skipped)
        except InvalidInputError as error:  # The other log and the blobs may still be sound.
            self._on_problem(str(error))
            return ImportResult(0, 0, 1, uncounted=True)

    async def _copy_blobs(self, folder: Path) -> tuple[int, int]:
        """They are the operator's own, so the budget does not stop them."""
        unlisted = await asyncio.to_thread(_unlistable, folder / "blobs")
        for path, cause in unlisted:
            self._on_problem(f"{path.relative_to(folder)}: cannot be listed: {cause}")
        files = await asyncio.to_thread(lambda: list(BlobFolder(folder / "blobs").files()))
        rejected, read = 0, partial(_read_blob, limit=self._blobs.max_blob_bytes)
        await self._blobs.load()
        for done, (digest, path) in enumerate(files, start=1):
            if digest not in self._blobs.sizes:
                data = await asyncio.to_thread(read, path, digest)
                if isinstance(data, bytes):
                    await self._blobs.put(digest, data)
                else:
                    rejected += 1
                    self._on_problem(f"{path.relative_to(folder)}: {data}")
            self._on_progress(done, len(files))
        return len(files) - rejected, rejected + len(unlisted)


def _unlistable(blobs: Path) -> list[tuple[Path, str | None]]:
    """A search passes in silence over another user's folder, and over a broken link."""
    found, paths = [], [blobs, blobs / "sha256"]
    for path in paths:
        try:
            names = os.listdir(path)
        except OSError as error:
            if os.path.lexists(path):
                found.append((path, error.strerror))
        else:
            if path.name == "sha256":
                paths.extend(path / name for name in names if len(name) == 2)
    return found


def _read_blob(path: Path, digest: bytes, limit: int) -> bytes | str:
    """The blob, or why it is not taken."""
    try:
        refuse_open_store(path)
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except InvalidInputError:
        return "is a link to a store that is in use"
    except OSError as error:
        return f"cannot be read: {error.strerror}"
    if len(data) > limit:
        return f"larger than {limit} bytes; raise pub.max_blob_bytes and move in again"
    return data if hashlib.sha256(data).digest() == digest else "damaged: its hash is not its name"
