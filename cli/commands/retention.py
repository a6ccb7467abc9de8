"""Dropping the start of an own log, by a rule or at once."""

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.parameters import OWN_LOG, WHOLE_FEED
from ebt_node.cli.wording import rule_in_words
from ebt_node.web.operations import retention


@command()
@click.argument("log", type=OWN_LOG)
@click.option(
    "--until-held-by",
    "readers",
    metavar="FEED",
    type=WHOLE_FEED,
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
        raise click.UsageError("Give --until-held-by, --entries or --days, or else --all.")
    retained = app.call(retention.retain, log, list(readers), entries, days, keep_all)
    app.out.result(retained)
    if retained.rule is None:
        app.out.say(f"Keeping every entry of the log {log}.")
    else:
        app.out.say(f"Keeping the log {log} {rule_in_words(retained.rule, app)}.")
    for warning in retained.warnings:
        app.out.note(f"Warning: {warning}")


@command()
@click.argument("log", type=OWN_LOG)
@click.option(
    "--before", metavar="SEQ", type=click.IntRange(1), required=True, help="The first to keep."
)
@click.option("--everywhere", is_flag=True, help="Ask every replica to drop them too.")
@click.option(
    "--force", is_flag=True, help="Drop the only copy; with --everywhere, sign despite a hold."
)
def trim(app: App, log: str, before: int, everywhere: bool, force: bool) -> None:
    """Drop a log's older entries, and free the space."""
    done = app.call(retention.trim, log, before, everywhere, force)
    app.out.result(done, f"The log {log} starts at sequence {done.first:,}.")
    if done.first < before:
        app.out.say(f"Entries go by whole blocks, and that one's block also holds {before:,}.")
    if everywhere:
        app.out.say("Replicas drop theirs as they hear of it, unless they gave receipts.")
