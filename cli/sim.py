"""`ebt-node sim`: one command for each scenario, with options made from its settings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields
from functools import partial
from inspect import getdoc
from pathlib import Path
from typing import Any

import click

from ebt_node.cli.command import common_options
from ebt_node.cli.parameters import Choice


class _Scenarios(click.Group):
    """Loads the simulator only once one of its commands is wanted."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from ebt_node.sim.scenarios import SCENARIOS

        return list(SCENARIOS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        from ebt_node.sim.scenarios import SCENARIOS
        from ebt_node.sim.settings import kinds

        if cmd_name not in SCENARIOS:
            return None
        settings = SCENARIOS[cmd_name].settings
        types = kinds(settings)
        options: list[click.Parameter] = [_option(f, types[f.name]) for f in fields(settings)]
        run = partial(_run, cmd_name)
        return common_options(
            click.Command(cmd_name, params=options, callback=run, help=getdoc(settings))
        )


@click.group(cls=_Scenarios)
@common_options
def sim() -> None:
    """Run the protocols in virtual time, over a model network."""


def _option(field: "Field[Any]", kind: Any) -> click.Option:
    flag = field.name.replace("_", "-")
    common: dict[str, Any] = {"default": field.default, "help": field.metadata.get("help")}
    if kind is bool:
        return click.Option([f"--{flag}/--no-{flag}"], show_default=True, **common)
    if kind is tuple:
        return click.Option([f"--{flag}"], multiple=True, **common)
    if choices := field.metadata.get("choices"):
        kind = Choice(list(choices))
    elif kind is Path:
        kind = click.Path(dir_okay=False, path_type=Path)
    return click.Option([f"--{flag}"], type=kind, show_default=True, **common)


def _run(name: str, /, **values: object) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from ebt_node.sim.scenarios import SCENARIOS, settings_for
    from ebt_node.storage.archive.outputs import check_output

    settings = settings_for(name, **values)
    if isinstance(plot := values.get("plot"), Path):
        check_output(plot)  # Before a run that may be long.
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(f"Simulating {name}", total=1)
        results = SCENARIOS[name].run(settings, lambda share: bar.update(task, completed=share))
    if "json" in click.get_current_context().meta:
        click.echo(json.dumps({key: results[key] for key in SCENARIOS[name].json_keys or results}))
    else:
        _print_table(results)
    SCENARIOS[name].check(results)


def _print_table(results: Mapping[str, Any]) -> None:
    """One row a figure. Results that hold several runs get a column for each."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    group = next((key for key, value in results.items() if _holds_runs(value)), None)
    runs = results[group] if group else {"": results}
    columns = {name: dict(_flatten(run)) for name, run in runs.items()}
    shared = {key: value for key, value in results.items() if key != group} if group else {}
    title = ", ".join(f"{key} {text}" for key, text in _flatten(shared))
    table = Table("", box=box.SIMPLE_HEAD, title=title or None, show_header=bool(group))
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    rows = list(dict.fromkeys(row for column in columns.values() for row in column))
    sections = [row.split()[0] for row in rows]
    for row in sorted(rows, key=lambda row: sections.index(row.split()[0])):
        table.add_row(row.replace("_", " "), *(column.get(row, "-") for column in columns.values()))
    Console(markup=False, highlight=False).print(table)


def _holds_runs(value: object) -> bool:
    runs = value.values() if isinstance(value, dict) else ()
    return bool(runs) and all(isinstance(run, dict) for run in runs)


def _flatten(results: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in results.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key} ")
        else:
            yield f"{prefix}{key}", _format(value)


def _format(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.6f}".rstrip("0").rstrip(".") if isinstance(value, float) else f"{value:,}"
    if isinstance(value, list):
        return ", ".join(map(_format, value))
    return "-" if value is None else str(value)
