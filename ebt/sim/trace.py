"""A readable record of a run: one event a line, with its time and its node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ebt_node.errors import InvalidInputError
from ebt_node.storage.archive.outputs import check_output


class Trace:
    """Writes a run's events as lines of text."""

    def __init__(self, file: TextIO, describe: Callable[[Any], str] = repr) -> None:
        self._file = file
        self.describe = describe  # Turns a frame into text.

    def write(self, now: float, node: int | str, text: str) -> None:
        self._file.write(f"{now:11.6f} {node:>5} {text}\n")


@contextmanager
def open_trace(path: Path | None, describe: Callable[[Any], str] = repr) -> Iterator[Trace | None]:
    """A trace that goes to a file, or None if there is no path."""
    if path is None:
        yield None
        return
    check_output(path)
    try:
        with open(path, "w", encoding="utf-8") as file:
            yield Trace(file, describe)
    except OSError as error:
        raise InvalidInputError(
            f"cannot write the trace to {path}: {error.strerror}; choose another file"
        ) from error


def labelled(path: Path, label: str) -> Path:
    """The file for one of several runs: `run.txt` becomes `run.LABEL.txt`."""
    return path.parent / f"{path.stem}.{label}{path.suffix}"
