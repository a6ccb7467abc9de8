"""Signs the JSON values of a file or a pipe, in batches. What is signed cannot be taken back."""

import os
import queue
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ebt_node.cli import files
from ebt_node.cli.app import App
from ebt_node.cli.output import count
from ebt_node.errors import EbtError, InvalidInputError, NodeStoppedError
from ebt_node.storage.files.streams import Source, name_of
from ebt_node.storage.files.text_files import json_values

MAX_WAITING_VALUES = 2000
# A pipe may stay open for days, so the home is given up this often for others to get their turn.
LEASE_SECONDS = 1.0

_END = object()


@dataclass
class BulkWriter:
    """Reads values, checks them, and hands them to `send` in the batches that `cut` makes."""

    app: App
    # Raises InvalidInputError for a value that `send` would refuse.
    check: Callable[[Any], object]
    cut: Callable[[Iterable[Any]], Iterable[list[Any]]]
    send: Callable[[list[Any]], object]
    # Whether an outermost array stands for its items. With None, one that is alone is refused.
    unwrap_arrays: bool | None
    sent: int = 0

    def run(self, name: str) -> None:
        """A file is checked whole before any of it is signed. A pipe is signed as it comes."""
        try:
            with files.source(name) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    return self._from_pipe(file)
                source, start = file if name == "-" else name, file.tell()
                total = sum(1 for _ in self._checked(source))
                file.seek(start)
                values = self._values(source)
                return self._send_all((value for _, value in values), total)
        except (NodeStoppedError, BrokenPipeError, KeyboardInterrupt) as error:
            done = f"at least the first {count(self.sent, 'value')} went in; read back to be sure"
            if isinstance(error, KeyboardInterrupt):
                self.app.out.note(f"Interrupted: {done}")
                raise
            cause = "the node stopped" if isinstance(error, EbtError) else "the output was closed"
            raise EbtError(f"{cause} before the end: {done}") from None
        except EbtError as error:
            done = f"the first {count(self.sent, 'value')} went in, so go on from there"
            raise type(error)(f"{error} ({done if self.sent else 'nothing was signed'})") from None

    def _send_all(self, values: Iterable[Any], total: int = 0) -> None:
        for batch in self.cut(values):
            self.send(batch)
            self.sent += len(batch)
            self.app.out.advance(self.sent, total)

    def _values(self, source: Source) -> Iterator[tuple[int, Any]]:
        values = json_values(source, unwrap_arrays=bool(self.unwrap_arrays))
        if self.unwrap_arrays is None and (first := next(values, None)) is not None:
            second = list(islice(values, 1)) if isinstance(first[1], list) else None
            if second == []:
                raise InvalidInputError(
                    f"{name_of(source)} is one JSON array, which could be one entry or many;"
                    " add --arrays items for an entry an item, or --arrays whole for one"
                )
            yield from [first, *(second or ())]
        yield from values

    def _checked(self, source: Source) -> Iterator[Any]:
        for line, value in self._values(source):
            try:
                self.check(value)
            except InvalidInputError as error:
                raise InvalidInputError(f"{name_of(source)}, line {line}: {error}") from None
            yield value

    def _from_pipe(self, pipe: Source) -> None:
        waiting: queue.Queue[Any] = queue.Queue(MAX_WAITING_VALUES)
        last: list[object] = []

        def read() -> None:
            try:
                for value in self._checked(pipe):
                    waiting.put(value)
                waiting.put(_END)
            except Exception as error:
                waiting.put(error)

        def arrived(value: Any) -> Iterator[Any]:
            while value is not _END and not isinstance(value, Exception):
                yield value
                if waiting.empty():
                    return
                value = waiting.get()
            last.append(value)

        threading.Thread(target=read, daemon=True).start()
        lease_ends = 0.0
        while not last:
            try:
                first = waiting.get(timeout=max(0, lease_ends - time.monotonic()))
            except queue.Empty:
                self.app.release()
                first = waiting.get()
                lease_ends = time.monotonic() + LEASE_SECONDS
            self._send_all(arrived(first))
        if isinstance(last[0], Exception):
            raise last[0]
