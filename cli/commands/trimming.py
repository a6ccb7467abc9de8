"""Dropping the start of an own log."""

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.web.operations import trimming


@command()
@click.argument("log")
@click.option(
    "--before", metavar="SEQ", type=click.IntRange(1), required=True, help="The first to keep."
)
@click.option("--everywhere", is_flag=True, help="Ask every replica to drop them too.")
@click.option(
    "--force", is_flag=True, help="Drop the only copy; with --everywhere, sign despite a hold."
)
def trim(app: App, log: str, before: int, everywhere: bool, force: bool) -> None:
    """Drop a log's older entries, and free the space."""
    done = app.call(trimming.trim, log, before, everywhere, force)
    app.out.result(done, f"The log {log} starts at sequence {done.first:,}.")
    if done.first < before:
        app.out.say(f"Entries go by whole blocks, and that one's block also holds {before:,}.")
    if everywhere:
        app.out.say("Replicas drop theirs as they hear of it, unless they gave receipts.")
