"""The files that commands name. "-" is standard input or output."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.storage.drafts import replacing
from ebt_node.storage.home import Home


@contextmanager
def source(name: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        try:
            # Unbuffered, since Python aborts if it exits while a thread reads a buffered stdin.
            file = stack.enter_context(
                open(0 if name == "-" else name, "rb", 0, closefd=name != "-")
            )
        except OSError as error:
            cause = error.strerror
            raise InvalidInputError(f"cannot read {name}: {cause}; check the path") from None
        yield file


@contextmanager
def target(name: str, home: Home) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all."""
    if name == "-":
        yield sys.stdout.buffer
        return
    if home.owns(Path(name)):
        raise InvalidInputError(f"{name} is one of the home's own files; use another")
    try:
        with replacing(Path(name)) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StorageError(f"cannot write {name}: {error.strerror}; check the path") from None
