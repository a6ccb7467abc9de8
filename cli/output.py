"""All that commands print: JSON for programs, and safe text, tables and bars for people."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from ebt_node.cli.signals import drop_output

if TYPE_CHECKING:
    from rich.console import Console

# What could move the cursor, forge a line, or reorder the text around it.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_JSON = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")
_NUMERIC = re.compile(r"[-0-9,.]*( [A-Za-z]{1,3})?")
_ID = re.compile(r"[@%&]\S{44}\.\w+")
_WIDTH_IN_A_PIPE = 10_000


def safe(text: object) -> str:
    """Text that stays on its line and drives no terminal. Escaping twice changes nothing."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def safe_json(line: bytes) -> bytes:
    """The same JSON value, with escapes for what JSON allows raw and a terminal would obey."""
    if line.isascii() and b"\x7f" not in line:  # Much faster than the search.
        return line
    return _UNSAFE_IN_JSON.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), line)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(number: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if number < 1024 or unit == "GiB":
            break
        number /= 1024
    return f"{number:,.{0 if unit == 'B' else 1}f} {unit}"


@lru_cache(1)  # The entries of a block share their time.
def when(milliseconds: float) -> str:
    """An author may claim any time."""
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(milliseconds / 1000))
    except (OverflowError, OSError, ValueError):
        return f"{milliseconds:>19g}"


def without_empty(result: Mapping[str, object], *caveats: str) -> dict[str, object]:
    """A result's caveats are printed only when there is something to them."""
    return {key: value for key, value in result.items() if value or key not in caveats}


class Output:
    """Prints for a command, and escapes it all. What is for people is left out under `--json`."""

    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self._flushes = True
        self._advance: Callable[[int, int], object] | None = None

    def result(self, value: object, text: str | None = None) -> None:
        """One line: `value` for a program, or `text`, if any, for a person."""
        if self.as_json:
            self.json_line(self._dumps(value))
        elif text is not None:
            self.say(text)

    @cached_property
    def _dumps(self) -> Callable[[object], bytes]:
        """Loaded on first use, so that a command which needs no node starts without it."""
        from ebt_node.web.json_codec import dumps

        return dumps

    def json_line(self, line: bytes) -> None:
        self.raw(safe_json(line) + b"\n")

    def raw(self, data: bytes) -> None:
        sys.stdout.buffer.write(data)
        if self._flushes:
            sys.stdout.buffer.flush()

    def say(self, text: str) -> None:
        if not self.as_json:
            sys.stdout.write(f"{safe(text)}\n")
            if self._flushes:
                sys.stdout.flush()

    @contextmanager
    def buffered(self) -> Iterator[None]:
        """For many lines with no wait between them, which then share system calls."""
        self._flushes = False
        try:
            yield
        finally:
            self._flushes = True
            sys.stdout.flush()

    def note(self, text: str) -> None:
        """A remark on stderr, also under `--json`. If nobody reads it, the work still goes on."""
        try:
            print(safe(text), file=sys.stderr, flush=True)
        except OSError:
            drop_output(sys.stderr)

    def table(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Columns of numbers are set to the right. With no titles, there is no header."""
        if self.as_json:
            return
        from rich.table import Table

        cells = [[_cell(value) for value in row] for row in rows]
        table = Table(box=None, pad_edge=False, show_header=any(columns), header_style="bold")
        for place, title in enumerate(columns):
            numeric = title and all(_NUMERIC.fullmatch(row[place]) for row in cells)
            # An id stays in one piece, so that it can be copied.
            is_ids = title and all(_ID.fullmatch(row[place]) for row in cells)
            table.add_column(
                title, justify="right" if numeric else "left", overflow="fold", no_wrap=bool(is_ids)
            )
        for row in cells:
            table.add_row(*row)
        screen = console()
        with screen.capture() as captured:
            screen.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)

    def fields(self, values: Mapping[str, object]) -> None:
        self.table(("", ""), values.items())

    @contextmanager
    def progress(self, title: str) -> Iterator[None]:
        """On a terminal, a bar for the progress that operations report within the block."""
        if not sys.stderr.isatty():
            yield
            return
        from rich import progress

        bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task(safe(title), total=None)
        self._advance = lambda done, total: bar.update(task, completed=done, total=total or None)
        try:
            with bar:
                yield
        finally:
            self._advance = None

    def advance(self, done: int, total: int) -> None:
        if self._advance is not None:
            self._advance(done, total)


def console(*, stderr: bool = False) -> "Console":
    """It takes no text for markup, and in a pipe it wraps no line."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _WIDTH_IN_A_PIPE
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else safe(value)
