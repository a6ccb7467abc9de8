"""How the demo looks. Under `--json` it is a line for each claim that was checked."""

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ebt_node.cli.output import Output, console

BAR_CELLS = 16

_COLOURS = {"Alice": "magenta", "Relay": "yellow", "Bob": "cyan", "Carol": "blue"}
_MAP = """\
                         ╭───  Bob
    Alice  ───  Relay  ──┤
                         ╰───  Carol"""


class Screen:
    """Draws the demo's scenes on the terminal."""

    def __init__(self, out: Output) -> None:
        self._out = out
        self._console = console()
        self._console.quiet = out.as_json
        self._scenes = 0
        self._claims = 0

    def opening(self) -> None:
        self._print()
        self._print(("  ebt-node", "bold"), "  signed feeds, replicated between peers")
        self._print()
        self._print(_MAP)

    @contextmanager
    def scene(self, title: str) -> Iterator[None]:
        self._scenes += 1
        self._print()
        self._print((f"  {self._scenes}  {title}", "bold"))
        if self._out.as_json or not self._console.is_terminal:
            yield
        else:
            with self._console.status(""):
                yield

    def peer(self, name: str, details: str) -> None:
        self._print(f"     {name:<7}", (details, "dim"))

    def action(self, text: str) -> None:
        self._print(("     › ", "dim"), text)

    def proven(self, claim: str) -> None:
        self._claims += 1
        self._out.result({"step": self._scenes, "checked": claim})
        self._print(("     ✓ ", "bold green"), claim)

    def holdings(
        self, columns: Sequence[str], rows: Mapping[str, Sequence[int]], keyless: Sequence[str]
    ) -> None:
        """A bar for each peer's share of each feed. The `keyless` cannot read the last one."""
        table = Table("", *columns, "", box=None, padding=(0, 3, 0, 0), header_style="bold")
        most = [max(column) for column in zip(*rows.values(), strict=True)]
        for name, heads in rows.items():
            bars = (_bar(head, top, _COLOURS[name]) for head, top in zip(heads, most, strict=True))
            table.add_row(
                Text(name, _COLOURS[name]), *bars, Text("no key" * (name in keyless), "dim")
            )
        self._console.print(Padding(table, (1, 0, 1, 5), expand=False))
        self._print((f"  All {self._claims} checks passed.", "bold green"))

    def farewell(self) -> None:
        self._print("  Next: ", (f"{_program()} demo --stay", "bold"), " keeps the peers up.\n")

    def staying(self, link: str, folder: Path) -> None:
        self._out.result({"dashboard": link, "homes": str(folder)})
        self._print(
            "\n  Weather stations have joined, with made-up readings. All stay until Ctrl-C."
        )
        self._print("  The relay's dashboard (the link works once):")
        self._print("     ", (link, "underline"))
        self._print("  In another terminal, try:")
        for home, words in (("alice", "publish hi"), ("bob", "clock"), ("relay", "dashboard")):
            self._print((f"     {_program()} --home {folder / home} {words}", "dim"))

    def _print(self, *parts: str | tuple[str, str]) -> None:
        text = Text.assemble(*parts)
        for name, colour in _COLOURS.items():
            text.highlight_regex(rf"\b{name}\b", colour)
        self._console.print(text, soft_wrap=True)


def _program() -> str:
    """After `make demo`, the command is not on the PATH."""
    return "ebt-node" if shutil.which("ebt-node") else sys.argv[0]


def _bar(head: int, top: int, colour: str) -> Text:
    full = BAR_CELLS * head // top
    return Text.assemble(("━" * full, colour), ("·" * (BAR_CELLS - full), "dim"), f" {head:>6,}")
