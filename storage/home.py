"""The folder that holds one node's files, and the lock that gives it one writer."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from ebt_node.errors import HomeBusyError, StorageError


def default_home() -> Path:
    return Path(os.environ.get("EBT_NODE_HOME") or platformdirs.user_data_dir("ebt-node"))


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Home":
        return cls(Path(path).expanduser().absolute())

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
    def blobs(self) -> Path:
        return self.path / "blobs"

    @property
    def socket(self) -> Path:
        return self.path / "socket"

    def owns(self, path: Path) -> bool:
        """Whether writing to `path` would destroy one of the home's own files."""
        path, own = path.resolve(), (self.secret, self.store, self.config, self.token)
        names = {file.name + end for file in own for end in ("", "-wal", "-shm")}
        names |= {"lock", self.watermark.name}
        return path.parent == self.path.resolve() and path.name in names


class HomeLock:
    """Held by the one process that writes a home. The system frees it if that process dies."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._holder = home.path / "lock.holder"
        self._lock = FileLock(home.path / "lock", mode=0o600, thread_local=False)

    def acquire(self) -> None:
        """Make the home if need be, and take the lock without waiting."""
        try:
            self._home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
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

    def release(self) -> None:
        self._lock.release()

    def describe_holder(self) -> str:
        try:
            return self._holder.read_text("utf-8", "replace")[:200] or "another process"
        except OSError:
            return "another process"
