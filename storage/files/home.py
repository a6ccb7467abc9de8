"""The folder that holds one node's files, and the lock that gives it one writer."""

import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from ebt_node.errors import HomeBusyError, InvalidInputError, StorageError
from ebt_node.storage.files.locks import is_locked

_OWN_NAMES = re.compile(
    r"secret|signed|config\.toml|tokens?|socket|blobs|stream-holds|lock(\.holder)?"
    r"|store\.sqlite(-wal|-shm|-journal)?|(replaced|restored|damaged|rescued)-[0-9]{8}-.*"
    # An `.ssb` folder has a secret too, and keeps its settings and messages in these.
    r"|config|flume|db2"
)
# `Home.has_writer` shares the lock for an instant. A writer outwaits it in so many short tries.
_TRIES, _TRY_SECONDS = 200, 0.005


def default_home() -> Path:
    named = os.environ.get("EBT_NODE_HOME")
    if named is not None and not named.strip():  # As a misspelt shell variable leaves it.
        raise InvalidInputError("EBT_NODE_HOME is empty; give it a folder, or unset it")
    return Path(named or platformdirs.user_data_dir("ebt-node"))


@dataclass(frozen=True)
class Home:
    """The paths of the files in one node's folder."""

    path: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Home":
        try:
            return cls(Path(path).expanduser().absolute())
        except RuntimeError:
            raise InvalidInputError(f"{path} names no user's folder; give the full path") from None

    @property
    def secret(self) -> Path:
        return self.path / "secret"

    @property
    def store(self) -> Path:
        return self.path / "store.sqlite"

    @property
    def watermark(self) -> Path:
        return self.path / "signed"

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def token(self) -> Path:
        return self.path / "token"

    @property
    def tokens(self) -> Path:
        return self.path / "tokens"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs"

    @property
    def stream_holds(self) -> Path:
        return self.path / "stream-holds"

    @property
    def socket(self) -> Path:
        return self.path / "socket"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    def exists(self) -> bool:
        return os.path.exists(self.secret) or os.path.exists(self.store)

    def has_run(self) -> bool:
        """A store alone may be a backup with that name, in a folder that is no home."""
        signs = self.secret, self.watermark, self.lock, self.path / "lock.holder"
        return self.exists() and any(map(os.path.exists, signs))

    def check_store(self) -> None:
        """For work that must not make a home, since a misspelt path would then pass unseen."""
        try:
            self.store.stat()
        except (FileNotFoundError, NotADirectoryError):
            found = "a secret but no store" if self.exists() else "no node"
            raise StorageError(
                f"there is {found} in {self.path}; check the path, or run `ebt-node init` or"
                " `ebt-node restore` there"
            ) from None
        except OSError as error:
            raise StorageError(f"cannot enter the home {self.path}: {error.strerror}") from None

    def owns(self, path: Path) -> bool:
        """Whether `path` is, or would be, one of the home's own files."""
        folder, path = Path(os.path.realpath(self.path)), Path(os.path.realpath(path))
        inside = path.relative_to(folder).parts if path.is_relative_to(folder) else ()
        return bool(inside) and is_own_name(inside[0])

    def has_writer(self) -> bool:
        """Whether some process, this one too, holds the home's lock. It writes nothing."""
        return is_locked(self.lock)


def is_own_name(name: str) -> bool:
    """Whether a home keeps a file or a folder of its own under this name."""
    return _OWN_NAMES.fullmatch(name) is not None


def home_that_owns(path: Path) -> Path | None:
    """The home, if there is any, that `path` is one of the own files of."""
    homes = map(Home, Path(os.path.realpath(path)).parents)
    return next((home.path for home in homes if home.owns(path) and home.has_run()), None)


class HomeLock:
    """Held by the one process that writes a home. The system frees it if that process dies."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._holder = home.path / "lock.holder"
        self._lock = FileLock(home.lock, mode=0o600, thread_local=False)
        # The folders that `acquire` made, innermost first.
        self._made: list[Path] = []

    def acquire(self) -> None:
        """Make the home if need be, and take the lock without waiting."""
        try:
            folders = (self._home.path, *self._home.path.parents)
            missing = [folder for folder in folders if not os.path.lexists(folder)]
            self._home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._take()
            self._made = missing
        except Timeout:
            raise HomeBusyError(
                f"the home {self._home.path} is held by {self.describe_holder()};"
                " stop that process, or use another home"
            ) from None
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise StorageError(
                f"cannot write to the home {self._home.path}: {cause}; mend that or choose another"
            ) from error
        try:
            self._holder.write_text(f"process {os.getpid()} ({Path(sys.argv[0]).name})", "utf-8")
        except (OSError, UnicodeError):
            return  # The name only improves a message, and a full disk must still open.

    def _take(self) -> None:
        for _ in range(_TRIES):
            try:
                self._lock.acquire(blocking=False)
                return
            except Timeout:
                if self._home.has_writer():
                    raise
            time.sleep(_TRY_SECONDS)
        self._lock.acquire(blocking=False)

    def release(self) -> None:
        """A folder that was made only to hold this lock goes with it."""
        with suppress(OSError):
            own = (self._holder, self._home.lock)
            if self._made and set(self._home.path.iterdir()) <= set(own):
                for file in own:
                    file.unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()
        self._lock.release()

    def describe_holder(self) -> str:
        try:
            return self._holder.read_text("utf-8", "replace")[:200] or "another process"
        except OSError:
            return "another process"
