"""Reading what the node holds."""

import sys
from contextlib import nullcontext, suppress
from typing import Any

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.output import when
from ebt_node.cli.parameters import FEED_OR_LOG, LOG, after_option
from ebt_node.cli.wording import feeds_in, gist, show_attachments
from ebt_node.errors import GapError, NodeStoppedError, NotFoundError, PrivateLogError
from ebt_node.node.feeds.change_reader import Change
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import values
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys import ids
from ebt_node.web import json_codec
from ebt_node.web.operations import reading


@command()
@click.argument("feed", type=FEED_OR_LOG)
@click.option("--log", metavar="NAME", type=LOG, help="Read this log of the feed.")
@click.option("--from", "start", metavar="SEQ", type=click.IntRange(0), help="The lowest sequence.")
@click.option("--to", "end", metavar="SEQ", type=click.IntRange(0), help="The highest sequence.")
@click.option("--limit", metavar="N", type=click.IntRange(0), help="Stop after this many.")
@click.option("--reverse", is_flag=True, help="Newest first.")
@click.option("--live", is_flag=True, help="Then wait for new ones.")
def read(app: App, feed: str, **span: Any) -> None:
    """Print a feed, or one of its logs, in order."""
    if span["live"] and span["reverse"]:
        raise click.UsageError("Give either --live or --reverse.")
    people, shown, gaps, is_closed = not app.out.as_json, 0, 0, False
    if span["log"] is None:
        app.feeds_shown = _feeds_in_line

    def show(item: Message | Entry) -> None:
        nonlocal shown
        shown += 1
        app.out.result(item, _line(item, app) if people else None)
        if people and isinstance(item, Entry):
            show_attachments(item, app)
        span["start"] = item.sequence + 1
        span["limit"] = span["limit"] and span["limit"] - 1

    def on_gap(gap: GapError) -> None:
        nonlocal gaps
        sys.stdout.flush()  # So that the note stands where the gap is.
        if gap.unreachable:
            app.out.note(f"Warning: {gap}")
        else:
            gaps += 1
            app.out.note(f"Entries up to {gap.last:,} were dropped before they were read.")

    def on_closed(error: PrivateLogError) -> None:
        nonlocal is_closed
        is_closed = True
        sys.stdout.flush()
        app.out.note(f"Warning: {error}")

    while True:
        try:
            with nullcontext() if span["live"] else app.out.buffered():
                app.stream(reading.read, show, feed, on_gap=on_gap, on_closed=on_closed, **span)
            break
        except NodeStoppedError:  # The store is still there, so a reader goes on from its place.
            if span["reverse"]:
                raise
    if gaps:
        raise NotFoundError(
            "some entries were not read, since they were trimmed or `request --keep` dropped them;"
            " read from a later one, or keep more of the log"
        )
    if people and not (shown or is_closed):
        log = "" if span["log"] is None else f" --log {span['log']}"
        app.out.note(f"Nothing of that is held. `ebt-node explain {feed}{log}` says why.")


@command()
@after_option
@click.option("--feed", metavar="FEED", type=FEED_OR_LOG, help="Only what this author writes.")
@click.option(
    "--log", metavar="PATTERN", type=LOG, help="Only the logs whose names match, as in 'sensor-*'."
)
@click.option("--live", is_flag=True, help="Then wait for new ones.")
def changes(app: App, after: str | None, feed: str | None, log: str | None, live: bool) -> None:
    """Print all messages and entries, in the order that they arrived."""
    people, start, gaps = not app.out.as_json, after, 0
    app.feeds_shown = lambda change: [change.message.author, *_feeds_in_line(change.message)]

    def show(change: Change) -> None:
        nonlocal after
        after, item = change
        app.out.result(change, f"{_source(item, app)}  {_line(item, app)}" if people else None)
        if people and isinstance(item, Entry):
            show_attachments(item, app)

    def warn(error: NotFoundError) -> None:
        sys.stdout.flush()
        app.out.note(f"Warning: {error}")

    def on_gap(gap: GapError) -> None:
        nonlocal after, gaps
        after, gaps = gap.cursor, gaps + 1
        warn(gap)

    while True:
        # If `serve` stops, the store is still there, so a reader goes on from its place.
        with suppress(NodeStoppedError), nullcontext() if live else app.out.buffered():
            app.stream(reading.read_changes, show, after, feed, log, live, on_gap, warn)
            break
    if gaps:
        raise NotFoundError("some entries were dropped before they were read; the rest is above")
    if people and after == start:
        app.out.note("Nothing of that is held and readable.")


@command()
@click.argument("id")
def get(app: App, id: str) -> None:
    """Print one message, by its id."""
    message = app.call(reading.get, id=id)
    app.out.result(message)
    if not app.out.as_json:
        app.out.fields(
            {
                "id": message.id,
                "author": app.name(message.author),
                "sequence": message.sequence,
                "signed": when(message.timestamp),
                "stored": when(message.received),
                "content": canonical.compact(message.content).decode(),
            }
        )


@command()
def clock(app: App) -> None:
    """Show the head of every feed and log held."""
    heads = app.call(reading.clock)
    app.out.result(heads)
    if not heads:
        app.out.say("Nothing is held yet. Try `ebt-node publish hello`.")
    elif not app.out.as_json:
        keys = ((*ids.split_key(key), sequence) for key, sequence in sorted(heads.items()))
        rows = [(feed, app.bare_name(feed) or "", log or "", head) for feed, log, head in keys]
        app.out.table(("feed", "name", "log", "sequence"), rows)


def _source(item: Message | Entry, app: App) -> str:
    author = app.name(item.author)
    return author if isinstance(item, Message) else f"{author}/{item.log}"


def _line(item: Message | Entry, app: App) -> str:
    if isinstance(item, Message):
        text = gist(item.content, app)
    else:
        text = json_codec.dumps(values.to_json(item.value)).decode()
    return f"{item.sequence:>6}  {when(item.timestamp)}  {text}"


def _feeds_in_line(item: Message | Entry) -> list[str]:
    return feeds_in(item.content) if isinstance(item, Message) else []
