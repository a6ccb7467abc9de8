"""The logs held, and who may read the own ones."""

from dataclasses import asdict

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.inputs import feeds_given
from ebt_node.cli.output import count, size, without_empty
from ebt_node.cli.parameters import FEED, OWN_LOG, WHOLE_FEED, feeds_file_option, force_option
from ebt_node.cli.wording import rule_in_words
from ebt_node.node.logs.listing import LogInfo
from ebt_node.web.operations import sharing

MAX_READERS_SHOWN = 3

_feeds_argument = click.argument("feeds", nargs=-1, metavar="[FEED]...", type=WHOLE_FEED)


@command()
@click.argument("log", type=OWN_LOG)
@_feeds_argument
@feeds_file_option
@click.option("--from-now", is_flag=True, help="Leave the entries so far closed to them.")
@force_option
def share(
    app: App, log: str, feeds: tuple[str, ...], file: str | None, from_now: bool, force: bool
) -> None:
    """Let feeds read one of your private logs."""
    readers = feeds_given(feeds, file)
    app.call(sharing.share, log, readers, from_now, force)
    since = "from now on" if from_now else "from its start"
    app.out.say(f"Shared the log {log} with {count(len(readers), 'feed')}, {since}.")


@command()
@click.argument("log", type=OWN_LOG)
@_feeds_argument
@feeds_file_option
@force_option
def unshare(app: App, log: str, feeds: tuple[str, ...], file: str | None, force: bool) -> None:
    """Close a log's later entries to feeds."""
    readers = feeds_given(feeds, file)
    app.call(sharing.unshare, log, readers, force)
    app.out.say(
        f"Later entries of the log {log} are closed to {count(len(readers), 'feed')}."
        " What a reader could read until now, it still can."
    )


@command()
@click.argument("feed", type=FEED, required=False)
def logs(app: App, feed: str | None) -> None:
    """List the logs held, and who can read yours."""
    held = app.call(sharing.logs, feed)
    for info in held:
        app.out.result(without_empty(asdict(info), "rule"))
    if not held and feed not in (None, "me"):
        app.out.say(f"No log of that feed is held. `ebt-node explain {feed} --log NAME` says why.")
    elif not held:
        app.out.say("No log is held. Try `ebt-node append notes '\"hello\"'`.")
    elif not app.out.as_json:
        rows = [
            (
                app.name(one.author),
                one.log,
                _access(one),
                _entries(one),
                size(one.bytes),
                _readers(app, one),
            )
            for one in held
        ]
        app.out.table(("author", "log", "access", "entries", "size", "readers"), rows)
        for one in held:
            if one.rule is not None:
                app.out.say(f"The log {one.log} is kept {rule_in_words(one.rule, app)}.")


def _access(info: LogInfo) -> str:
    return "closed" if not info.readable else "private" if info.private else "public"


def _entries(info: LogInfo) -> str:
    if info.first <= info.last:
        return f"{info.first:,} to {info.last:,}"
    return f"none of {info.last:,}" if info.last else "none"


def _readers(app: App, info: LogInfo) -> str:
    feeds = list(dict.fromkeys([*info.receipts, *info.readers]))
    shown = [
        app.name(feed) + (f" has {info.receipts[feed]:,}" if feed in info.receipts else "")
        for feed in feeds[:MAX_READERS_SHOWN]
    ]
    more = len(feeds) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
