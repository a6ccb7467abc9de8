"""Puts a backup back. The home changes only once the backup has passed every check.

Settings go in first, then blobs, and the store last, so a crash leaves no data in an open home.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ebt_node.config import audience, config_file
from ebt_node.config.audience import Audience
from ebt_node.errors import InvalidInputError
from ebt_node.node.home import locked, restore_secret
from ebt_node.node.maintenance import worker
from ebt_node.node.maintenance.repair import repair_file, salvaged
from ebt_node.storage.archive.outputs import Kind, kind_of
from ebt_node.storage.backup import backup_file, carry_over
from ebt_node.storage.blobs.blob_files import BlobFolder
from ebt_node.storage.db import copies, database, meta, schema
from ebt_node.storage.files import atomic_write
from ebt_node.storage.files.home import Home, home_that_owns
from ebt_node.storage.keys.identity import Identity, read_secret
from ebt_node.storage.network import peers
from ebt_node.storage.progress import ReportProgress
from ebt_node.storage.repair import fsck, salvage
from ebt_node.storage.repair.fsck import Damage, Findings


@dataclass(frozen=True, slots=True)
class Restored:
    """What a restore put back."""

    # Whose backup it is.
    id: str
    feeds: int
    messages: int
    # Where the store that the home had is now.
    set_aside: str | None
    # A backup holds no secret. If the home has none either, `init --secret` must follow.
    has_secret: bool
    # What was left out of a damaged backup.
    damage: list[Damage]
    blobs: int
    # What became of the settings, where that is not simply that the backup's were put back.
    notes: list[str]


@dataclass(frozen=True, slots=True)
class _Settings:
    """A node's `config.toml`, and how closed that node was, whatever the file says."""

    text: str
    audience: Audience


@dataclass(frozen=True, slots=True)
class Restore:
    """One restore of the backup at `path` into `home`."""

    home: Home
    path: Path
    secret: Identity | None
    repair: bool
    # As the caller's arguments and environment set it, over the home's config.
    present: Audience

    async def run(self, wait: float, on_progress: ReportProgress | None) -> Restored:
        self._check_path()
        async with locked(self.home, wait):
            return await worker.run(self._restore, on_progress)

    def _check_path(self) -> None:
        path = self.path
        if os.path.realpath(path) == os.path.realpath(self.home.store):
            raise InvalidInputError(f"{path} is one of the home's own files; name a backup")
        try:
            kind = None if path.is_fifo() else kind_of(path)
        except OSError as error:
            raise InvalidInputError(
                f"cannot read {path}: {error.strerror}; check the path"
            ) from None
        if kind not in (Kind.BACKUP, Kind.DATABASE):
            raise InvalidInputError(
                f"{path} is not a backup; name a file that `ebt-node backup` wrote,"
                " or use `ebt-node import` for an archive"
            )

    def _restore(self, tick: ReportProgress) -> Restored:
        home = self.home
        with database.storage_errors(home.store), ExitStack() as stack:
            temp = stack.enter_context(atomic_write.temp_file_beside(home.store))
            source = stack.enter_context(closing(salvage.connect(self.path)))
            temp, found = self._copy_in(temp, tick)
            with (
                closing(database.open_writer(temp)) as db,
                _former_store(home) as former,
                database.transaction(db),
            ):
                owner, was_here = self._owner(db, former)
                count, theirs = self._read_label(db, found)
                ours = self._own_settings(former)
                meta.put(db, meta.OWNER, owner)
                # This home's config.toml may lack those peers, which must still be heard from.
                peers.set_configured(db, {})
                if former is not None:
                    carry_over.carry_over(former, db, owner, self._identity())
            self._check_network(ours, theirs, was_here)
            blobs = sum(1 for _ in backup_file.sound_blobs(source, count, tick))
            if blobs < count:
                lost = f"{count - blobs} of its {count} blobs cannot be read"
                found.damage.append(Damage(None, None, lost))
            self._refuse_damage(found)
            repair_file(temp, home, found, is_copy=True)
            tick(1, 1)  # Work that was cancelled must not go on with what it half read.
            notes = _put_settings(home, ours, theirs)
            folder = BlobFolder(home.blobs)
            for blob in backup_file.sound_blobs(source, count, tick):
                folder.write(*blob)
            former_path = copies.swap(temp, home.store, "replaced")
        if self.secret is not None:
            restore_secret(home, self.secret)
        set_aside, has_secret = str(former_path) if former_path else None, home.secret.exists()
        return Restored(
            owner, found.feeds, found.messages, set_aside, has_secret, found.damage, blobs, notes
        )

    def _copy_in(self, temp: Path, tick: ReportProgress) -> tuple[Path, Findings]:
        """The backup's store, in the present version, and what is wrong in it."""
        try:
            with closing(database.connect_existing(self.path)) as source:
                if not schema.version_of(source, str(self.path)):
                    raise InvalidInputError(f"{self.path} is an empty database; name a backup")
                copies.copy(source, temp, tick)
            with closing(sqlite3.connect(temp, isolation_level=None)) as db:
                backup_file.drop_blobs(db)
                schema.migrate(db, schema.version_of(db, str(self.path)))
            found = fsck.check_file(temp, tick)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not database.is_damage(error):
                raise
            found = Findings()
            found.mark_broken(f"SQLite cannot read the file: {error}")
        self._refuse_damage(found)
        if not found.broken:
            return temp, found
        temp = temp.with_name("salvaged")
        rest = salvaged(self.path, temp, tick)
        return temp, replace(rest, damage=found.damage + rest.damage, broken=True)

    def _refuse_damage(self, found: Findings) -> None:
        if found.damage and not self.repair:
            raise InvalidInputError(
                f"the backup {self.path} is damaged ({found.damage[0]}); use another, or add"
                " --repair to take what is sound"
            )

    def _identity(self) -> Identity | None:
        return read_secret(self.home.secret) if self.home.secret.exists() else self.secret

    def _owner(self, db: sqlite3.Connection, former: sqlite3.Connection | None) -> tuple[str, bool]:
        """Whose backup it is, and whether the home had a store of that identity."""
        home, path, stored = self.home, self.path, None
        if former is not None:
            with carry_over.as_far_as_readable():
                stored = meta.owner(former)
        ours = read_secret(home.secret).id if home.secret.exists() else stored
        owner: str | None = meta.owner(db) or ours
        if owner is None:
            raise InvalidInputError(f"{path} names no owner; run `ebt-node init --secret` first")
        if self.secret is not None and self.secret.id != owner:
            raise InvalidInputError(f"{path} belongs to {owner}; give that identity's secret")
        if ours not in (None, owner):
            raise InvalidInputError(
                f"{path} belongs to {owner}, and the home {home.path} to {ours};"
                " restore it into a new home"
            )
        return owner, stored == owner

    def _read_label(self, db: sqlite3.Connection, found: Findings) -> tuple[int, _Settings | None]:
        """How many blobs the backup has, and its settings, if it has any."""
        origin = home_that_owns(self.path)
        text = "" if origin is None else audience.config_text(Home(origin))
        remembered = audience.overrides(db, text)
        audience.forget_overrides(db)
        try:
            if (label := backup_file.take_label(db)) is not None:
                Audience.in_config(label.config)
                return label.blobs, _Settings(label.config, Audience.read(label._asdict()))
            is_lost = found.broken
        except (ValueError, RecursionError):
            is_lost = True
        if origin is not None:  # A bare store, beside its config.
            return 0, _Settings(text, audience.effective(text, remembered))
        if is_lost:
            lost = "no settings or blobs can be read, so `allow` is set to nobody"
            found.damage.append(Damage(None, None, lost))
            remembered["allow"] = ()
        return 0, _Settings("", Audience(**remembered)) if remembered else None

    def _own_settings(self, former: sqlite3.Connection | None) -> _Settings:
        text, remembered = audience.config_text(self.home), {}
        if former is not None:
            with carry_over.as_far_as_readable():
                remembered = audience.overrides(former, text)
        return _Settings(text, audience.effective(text, remembered, self.present))

    def _check_network(self, ours: _Settings, theirs: _Settings | None, was_here: bool) -> None:
        """A node may have moved to another private network since. A new home must not move it."""
        if theirs is None or was_here or ours.audience.caps == theirs.audience.caps:
            return
        if ours.audience.is_private and theirs.audience.is_private:
            raise InvalidInputError(
                f"{self.path} is of one private network, and the home {self.home.path} is set to"
                " another; restore it with no `caps` in the config, the environment or a flag"
            )


@contextmanager
def _former_store(home: Home) -> Iterator[sqlite3.Connection | None]:
    """The store that is to be replaced, as it is: it may be damaged, or of an older version."""
    with ExitStack() as stack:
        former = None
        with suppress(sqlite3.Error):
            former = stack.enter_context(closing(salvage.connect(home.store)))
        yield former


def _put_settings(home: Home, ours: _Settings, theirs: _Settings | None) -> list[str]:
    """The home's own config stays if it has one, and is narrowed to what both let in."""
    notes = []
    if theirs is None:
        if ours.audience == Audience():
            notes.append(
                "This backup holds no settings, so the node is open to all; if it had `caps` or"
                f" `allow`, put them in {home.config} before you serve it."
            )
        theirs = _Settings("", Audience())
    text = ours.text or theirs.text
    changes = ours.audience.within(theirs.audience).beyond(Audience.in_config(text))
    if theirs.text and theirs.text != text:
        unused = _keep(home, "restored", theirs.text)
        notes.append(f"The home keeps its own config.toml; the backup's is in {unused}.")
    if changes:
        text = config_file.edited(text, changes, str(home.config))
        former = f"; the former is {_keep(home, 'replaced', ours.text)}" if ours.text else ""
        notes.append(
            f"To keep the node as closed as it was, {' and '.join(changes)} went into"
            f" {home.config}{former}."
        )
    if text != ours.text:
        config_file.write(home.config, text)
    return notes


def _keep(home: Home, label: str, text: str) -> Path:
    path = copies.unused_name(home.path, label, ".toml")
    config_file.write(path, text)
    return path
