"""Why a feed is not arriving, and which feeds have forked."""

import re
import time

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.output import when
from ebt_node.cli.parameters import FEED_OR_LOG, FILE, LOG
from ebt_node.errors import InvalidInputError
from ebt_node.node.feeds.forks import Fork
from ebt_node.storage.files.streams import name_of
from ebt_node.storage.files.text_files import json_values
from ebt_node.storage.keys import ids
from ebt_node.web.operations import maintenance

_FEED_ID = re.compile(ids.FEED_ID_PATTERN)


@command()
@click.argument("feed", type=FEED_OR_LOG)
@click.option("--log", metavar="NAME", type=LOG, help="One of the feed's named logs.")
def explain(app: App, feed: str, log: str | None) -> None:
    """Say why a feed is, or is not, arriving, with a reason for each peer."""
    found = app.call(maintenance.explain, feed=feed, log=log)
    if app.out.as_json:
        app.out.result(found)
        return
    for sentence in found.summary:
        app.out.say(_FEED_ID.sub(lambda match: app.name(match[0]), sentence))
    for peer in found.peers:
        app.out.say("")
        app.out.say(app.name(peer.id))
        app.out.say(f"  {peer.reason}")
        if peer.last_level is not None:
            app.out.say(f"  Last level with it: {_moment(peer.last_level)}.")
        if peer.error is not None and peer.error_at is not None:
            app.out.say(f"  Last error, {_moment(peer.error_at)}: {peer.error}.")


@command()
@click.option(
    "--check", metavar="FILE", type=FILE, help="Verify the proofs that `forks --json` printed."
)
def forks(app: App, check: str | None) -> None:
    """List the feeds whose author signed two histories. With --json, also the proofs."""
    found = app.call(maintenance.forks) if check is None else _checked_forks(check)
    for fork in found:
        author, log = ids.split_key(fork.feed)
        name = author if check is not None or app.out.as_json else app.name(author)
        what = name if log is None else f"The log {log!r} of {name}"
        where = "at" if fork.exact else "at or before"
        verdict = "" if check is None else " The proof holds."
        app.out.result(fork, f"{what} has forked {where} sequence {fork.sequence}.{verdict}")
    if check is None:
        app.out.say("`ebt-node forks --json` prints the proofs." if found else "No fork is known.")


def _checked_forks(file: str) -> list[Fork]:
    found = []
    for line, form in json_values(file, unwrap_arrays=True):
        try:
            found.append(Fork.check(form))
        except InvalidInputError as error:
            raise InvalidInputError(f"{name_of(file)}, line {line}: {error}") from None
    if not found:
        raise InvalidInputError(f"{name_of(file)} is empty; give what `forks --json` prints")
    return found


def _moment(seconds: float) -> str:
    return "just now" if abs(time.time() - seconds) < 2 else when(seconds * 1000)
