"""A file or a folder that the driver and the executors all reach: on a shared disk, or on S3."""

import io
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

from pyarrow import fs

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline.paths import Location, is_on_s3, local_path
from ebt_node.storage.files.atomic_write import replacing, sync_folder

_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]+", re.ASCII)
# Each read from S3 is a request.
_READ_BYTES = 4 << 20


class Listed(NamedTuple):
    """What a listing says of a file or a folder."""

    place: "Place"
    # None for a folder.
    size: int | None
    modified: float | None


@dataclass(frozen=True, order=True)
class Place:
    """It is sent to executors, so it holds no credential: each process finds its own."""

    path: str
    on_s3: bool = False
    endpoint: str | None = field(default=None, compare=False)

    @classmethod
    def at(cls, location: Location) -> "Place":
        if not is_on_s3(location):
            return cls(str(local_path(location).resolve()))
        names = [name for name in os.fspath(location).split("/")[1:] if name]
        if not (names and _BUCKET.fullmatch(names[0])) or {".", ".."} & set(names):
            raise InvalidInputError(
                "a URL of S3 is s3://BUCKET/PREFIX; give the keys and the host in AWS_* variables"
            )
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        return cls("/".join(names), True, endpoint or None)

    def __str__(self) -> str:
        return f"s3://{self.path}" if self.on_s3 else self.path

    def __truediv__(self, name: str) -> "Place":
        return replace(self, path=f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Place":
        return replace(self, path=self.path.rpartition("/")[0])

    @property
    def filesystem(self) -> fs.FileSystem:
        return _s3(self.endpoint) if self.on_s3 else fs.LocalFileSystem()

    def find(self) -> Listed | None:
        info = self.filesystem.get_file_info(self.path)
        return None if info.type == fs.FileType.NotFound else self._listed(info)

    def listing(self, *, recursive: bool = False) -> list[Listed]:
        """Empty if there is no such folder."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(map(self._listed, self.filesystem.get_file_info(selector)))

    def open(self) -> IO[bytes]:
        return io.BufferedReader(self.filesystem.open_input_file(self.path), _READ_BYTES)

    def write(self, data: bytes) -> None:
        """Whole or not at all."""
        self.parent.make_folder()
        with (
            self.filesystem.open_output_stream(self.path, compression=None)
            if self.on_s3
            else replacing(Path(self.path))
        ) as file:
            file.write(data)

    def copy_to(self, target: "Place") -> None:
        """No byte passes through this process."""
        if self.on_s3:
            self.filesystem.copy_file(self.path, target.path)
        else:
            os.link(self.path, target.path)
            target.sync()

    def sync(self) -> None:
        """What S3 has accepted is durable already."""
        if not self.on_s3:
            with open(self.path, "rb") as file:
                os.fsync(file.fileno())
            sync_folder(Path(self.parent.path))

    def make_folder(self) -> None:
        if not self.on_s3:
            os.makedirs(self.path, exist_ok=True)

    def delete(self) -> None:
        """The file, or the folder with all in it. Another job may be deleting it too."""
        try:
            if (found := self.find()) is not None and found.size is None:
                self.filesystem.delete_dir(self.path)
            elif found is not None:
                self.filesystem.delete_file(self.path)
        except OSError:
            if self.find() is not None:
                raise

    def _listed(self, info: fs.FileInfo) -> Listed:
        modified = info.mtime_ns and info.mtime_ns / 1e9
        return Listed(replace(self, path=info.path), info.size if info.is_file else None, modified)


@cache
def _s3(endpoint: str | None) -> fs.FileSystem:
    return fs.S3FileSystem(endpoint_override=endpoint, connect_timeout=10, request_timeout=120)
