"""The files that commands name. "-" is standard input or output."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import click

from ebt_node.cli.parameters import FILE
from ebt_node.config.audience import Audience, output_mode
from ebt_node.config.loading import load_config
from ebt_node.errors import InvalidInputError
from ebt_node.storage.archive.outputs import Kind, check_output, writing_to
from ebt_node.storage.files.home import Home
from ebt_node.storage.files.locks import refuse_open_store


@contextmanager
def source(name: str) -> Iterator[IO[bytes]]:
    refuse_open_store(name)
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


def _output_name(_context: click.Context, _option: click.Parameter, name: str) -> str:
    """A name for standard output, such as /dev/stdout, is "-": the shell has opened that file."""
    with suppress(OSError, ValueError):
        if os.path.samestat(os.stat(name), os.fstat(1)):
            return "-"
    return name


output_option = partial(
    click.option, "--output", "-o", metavar="F", type=FILE, default="-", callback=_output_name
)


@contextmanager
def target(name: str, home: Home, *, may_replace: Kind | None = None) -> Iterator[IO[bytes]]:
    """A file that appears whole or not at all, and is as private as the home's node."""
    if name == "-":
        yield sys.stdout.buffer
        return
    check_output(name, may_replace=may_replace)
    flags = {"caps": click.get_current_context().meta.get("caps")}
    present = Audience.of(load_config(home.config, flags))
    with writing_to(Path(name), output_mode(home, present)) as file:
        yield file
