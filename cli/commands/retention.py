"""The rules by which own logs are trimmed."""

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.output import count
from ebt_node.storage.feeds.retention import Rule
from ebt_node.web.operations import retention


@command()
@click.argument("log")
@click.option(
    "--until-held-by",
    "readers",
    metavar="FEED",
    multiple=True,
    help="Keep an entry until this feed has signed a receipt for it. Repeat it for more.",
)
@click.option("--entries", metavar="N", type=click.IntRange(0), help="Keep the last N entries.")
@click.option("--days", metavar="D", type=click.FloatRange(0), help="Keep an entry for D days.")
@click.option("--all", "keep_all", is_flag=True, help="End the rule, and keep every entry.")
def retain(
    app: App,
    log: str,
    readers: tuple[str, ...],
    entries: int | None,
    days: float | None,
    keep_all: bool,
) -> None:
    """Trim one of your logs once all of these conditions allow it."""
    if not (keep_all or readers) and entries is None and days is None:
        raise click.UsageError("give --until-held-by, --entries or --days, or else --all.")
    retained = app.call(retention.retain, log, list(readers), entries, days, keep_all)
    app.out.result(retained)
    if retained.rule is None:
        app.out.say(f"Keeping every entry of the log {log}.")
    else:
        app.out.say(f"Keeping the log {log} {in_words(app, retained.rule)}.")
    for warning in retained.warnings:
        app.out.note(f"Warning: {warning}")


def in_words(app: App, rule: Rule) -> str:
    readers, parts = rule.until_held_by, []
    if readers:
        who = app.name(readers[0]) if len(readers) == 1 else count(len(readers), "feed")
        parts.append(f"until held by {who}")
    if rule.entries is not None:
        parts.append(f"for its last {count(rule.entries, 'entry', 'entries')}")
    if rule.days is not None:
        parts.append(f"for {rule.days:g} day{'s' * (rule.days != 1)}")
    return " and ".join(parts)
