"""Writes a DataFrame's rows into a node's log, exactly once.

The rows are saved first, so that a second try has the same ones in the same order. Before each
block is appended, its sequence is saved too. Given that as `expect`, the node never takes it twice.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import platformdirs
from filelock import FileLock
from pyspark.sql import DataFrame
from pyspark.sql.streaming.query import StreamingQuery

from ebt_node import BlockingNode
from ebt_node.client.connection import is_served
from ebt_node.errors import (
    EbtError,
    InvalidInputError,
    NetworkError,
    PublishRefusedError,
    StorageError,
)
from ebt_node.pipeline.frames import json_texts
from ebt_node.pipeline.node_api import NodeApi, api_at
from ebt_node.pipeline.paths import Location, local_path
from ebt_node.storage.feeds.appending import MISPLACED
from ebt_node.storage.files.atomic_write import put_in_place, replacing, temp_file_beside
from ebt_node.storage.files.home import Home
from ebt_node.storage.formats import logs, values
from ebt_node.storage.keys import ids


class _Log(Protocol):
    """One of a node's own logs."""

    key: str

    def last(self) -> int:
        """The sequence of its last entry, or 0."""

    def append(self, batch: Sequence[Any], expect: int) -> None: ...


class _Target(NamedTuple):
    """On Connect it is sent to the server, so it holds no open node and no token."""

    node: Location | BlockingNode
    log: str
    public: bool
    token_file: Location | None

    @contextmanager
    def opened(self) -> Iterator[_Log]:
        if isinstance(self.node, BlockingNode):
            yield _OwnLog(self.node, self)
        elif api := api_at(self.node, self.token_file):
            yield _RemoteLog(api, self)
        else:
            home = Home.at(local_path(self.node))
            home.check_store()
            with (
                BlockingNode.attach(home.path)
                if is_served(home)
                else BlockingNode(home.path) as node
            ):
                yield _OwnLog(node, self)


def write_log(
    frame: DataFrame,
    node: Location | BlockingNode,
    log: str,
    *,
    checkpoint: Location | None = None,
    token_file: Location | None = None,
    public: bool = False,
    once: bool = False,
) -> int | StreamingQuery:
    """Append each row to `log`, as an object with a key for each column.

    `node` is a home, the URL of a node's API, or an open BlockingNode. For a batch this returns
    the number of rows. For a stream, which needs a `checkpoint` folder, it returns the query.
    With `once`, that ends when it has written what is available.
    """
    target = _Target(node, log, public, token_file)
    with target.opened() as opened:  # A mistake is refused before anything runs.
        name = sha256(opened.key.encode()).hexdigest()[:16]
    if repeated := [name for name in frame.columns if frame.columns.count(name) > 1]:
        raise InvalidInputError(f"two columns are called {repeated[0]!r}; rename or drop one")
    if checkpoint is None and frame.isStreaming:
        raise InvalidInputError("a stream needs `checkpoint`, a folder for how far it has come")
    top = platformdirs.user_state_path("ebt-node") if checkpoint is None else local_path(checkpoint)
    folder = top.absolute() / f"write-log-{name}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not frame.isStreaming:
        return _write_batch(target, folder, frame, remember=checkpoint is not None)
    writer = frame.writeStream.option("checkpointLocation", f"file:{folder / 'spark'}")
    writer = writer.trigger(availableNow=True) if once else writer
    return writer.foreachBatch(partial(_write_micro_batch, target, folder)).start()


def _write_batch(target: _Target, folder: Path, frame: DataFrame, *, remember: bool) -> int:
    """The same rows, in any order, are taken for another try of the same write."""
    with FileLock(folder / "lock"), temp_file_beside(folder / "rows") as rows:
        count, digest = _save_rows(frame, rows)
        write = _Write(folder / digest)
        write.begin(rows)
        write.finish(target)
        if not remember:
            shutil.rmtree(write.folder)
    return count


def _write_micro_batch(target: _Target, folder: Path, frame: DataFrame, number: int) -> None:
    """Spark gives a batch again, with its number, if it did not see that batch end."""
    with FileLock(folder / "lock"), temp_file_beside(folder / "rows") as rows:
        # A repeated batch is read too, since Spark saves a query's state as the rows are read.
        _save_rows(frame, rows)
        write = _Write(folder / "spark" / f"batch-{number}")
        write.begin(rows)
        write.finish(target)
        shutil.rmtree(folder / "spark" / f"batch-{number - 1}", ignore_errors=True)


def _save_rows(frame: DataFrame, path: Path) -> tuple[int, str]:
    """A JSON object a line. Returns their number, and a hash that their order does not change."""
    count = total = 0
    with path.open("wb") as file:
        for count, text in enumerate(json_texts(frame), 1):
            try:
                values.pack(json.loads(text))
            except InvalidInputError as error:
                raise InvalidInputError(f"row {count}: {error}") from None
            file.write(line := text.encode() + b"\n")
            total += int.from_bytes(sha256(line).digest())
    return count, f"{total % 2**128:032x}"


class _Write:
    """The folder of one write: its rows until they are all in the log, and how far it has come."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._rows, self._progress = folder / "rows", folder / "progress"

    def begin(self, rows: Path) -> None:
        """Take these rows, unless an earlier try has left its own."""
        if not self._progress.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            put_in_place(rows, self._rows)
            self._save(0, None)

    def finish(self, target: _Target) -> None:
        if not self._rows.exists():
            return
        done, expect = json.loads(self._progress.read_bytes())
        with self._rows.open("rb") as file, target.opened() as log:
            blocks = enumerate(logs.batches(map(json.loads, file)))
            for number, batch in islice(blocks, done, None):
                if expect is None or not self._send_again(log, batch, expect):
                    self._send(log, batch, number)
                expect = None
        self._rows.unlink()

    def _send(self, log: _Log, batch: Sequence[Any], number: int) -> None:
        while True:
            self._save(number, expect := log.last() + 1)
            try:
                if _append(log, batch, expect):
                    return
            except (NetworkError, StorageError):
                raise
            except EbtError:  # It was refused, and so is surely not in the log.
                self._save(number, None)
                raise

    def _send_again(self, log: _Log, batch: Sequence[Any], expect: int) -> bool:
        """An earlier try may or may not have put the block there."""
        try:
            return _append(log, batch, expect)
        except PublishRefusedError as error:
            raise PublishRefusedError(
                f"cannot go on with an unfinished write: {error}. To write all its rows again,"
                f" delete {self.folder}"
            ) from None

    def _save(self, done: int, expect: int | None) -> None:
        with replacing(self._progress) as file:
            file.write(json.dumps([done, expect]).encode())


def _append(log: _Log, batch: Sequence[Any], expect: int) -> bool:
    """False if another writer's values have that place."""
    try:
        log.append(batch, expect)
    except PublishRefusedError as error:
        if MISPLACED not in str(error):
            raise
        return False
    return True


class _OwnLog:
    def __init__(self, node: BlockingNode, target: _Target) -> None:
        self._node, self._target = node, target
        self.key = ids.log_key(node.id, target.log)

    def last(self) -> int:
        own = self._node.logs(self._node.id)
        return next((one.last for one in own if one.log == self._target.log), 0)

    def append(self, batch: Sequence[Any], expect: int) -> None:
        self._node.append(self._target.log, *batch, public=self._target.public, expect=expect)


class _RemoteLog:
    def __init__(self, api: NodeApi, target: _Target) -> None:
        self._api, self._target = api, target
        self.key = ids.log_key(api.get("/api/whoami")["id"], target.log)

    def last(self) -> int:
        own = self._api.get("/api/logs", feed="me")
        return next((one["last"] for one in own if one["log"] == self._target.log), 0)

    def append(self, batch: Sequence[Any], expect: int) -> None:
        forms, (_, log, public, _) = list(map(values.to_json, batch)), self._target
        self._api.post("/api/append", log=log, values=forms, public=public, expect=expect)
