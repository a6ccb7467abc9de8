"""Writing to the own feed and logs, and choosing what to fetch."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import click

from ebt_node.cli import files
from ebt_node.cli.app import App
from ebt_node.cli.bulk_writer import BulkWriter
from ebt_node.cli.command import command
from ebt_node.cli.inputs import content_given, feeds_given, parse_json
from ebt_node.cli.output import count
from ebt_node.cli.parameters import (
    FILE,
    LOG,
    OWN_LOG,
    WHOLE_FEED,
    WHOLE_FEED_OR_LOG,
    Choice,
    feeds_file_option,
    force_option,
)
from ebt_node.cli.wording import show_attachments
from ebt_node.errors import InvalidInputError
from ebt_node.node.attached_files import sources_of
from ebt_node.node.runtime import now_ms
from ebt_node.storage.feeds import sealing
from ebt_node.storage.files.streams import name_of
from ebt_node.storage.formats import classic, logs, values
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity, read_secret
from ebt_node.web.operation import AnyOperation
from ebt_node.web.operations import attachments, publishing

# One commit. A running node stores nothing else meanwhile.
BATCH_CONTENTS = 1000
_NEGATIVE = re.compile(r"-[0-9][0-9.eE+-]*")


def _expect_option(item: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"The sequence that the first {item} should get, which makes a retry safe."
    return click.option("--expect", metavar="SEQ", type=click.IntRange(1), help=text)


@command()
@click.argument("text", required=False)
@click.option("--content", metavar="JSON", help='Any content, such as \'{"type": "about"}\'.')
@click.option("--file", metavar="F", type=FILE, help="One content a line; - is stdin.")
@_expect_option("message")
@force_option
def publish(
    app: App,
    text: str | None,
    content: str | None,
    file: str | None,
    expect: int | None,
    force: bool,
) -> None:
    """Add to your main feed. TEXT makes a post."""
    if [text, content, file].count(None) != 2:
        raise click.UsageError("Give one of TEXT, --content and --file.")
    if file is not None:
        _publish_file(app, file, expect, force)
        return
    message = app.call(publishing.publish, content_given(text, content), expect, force)
    app.out.result(message, f"Published message {message.sequence:,}: {message.id}")


class _TakesNegativeNumbers(click.Command):
    """click takes `-5` for an option. With a space before it, it is the same JSON and no option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        last = [f" {word}" if _NEGATIVE.fullmatch(word) else word for word in args[1:]]
        return super().parse_args(ctx, args[:1] + last)


@command(cls=_TakesNegativeNumbers)
@click.argument("log", type=OWN_LOG)
@click.argument("value", required=False)
@click.option("--file", metavar="F", type=FILE, help="One value a line; - is stdin.")
@click.option(
    "--arrays",
    type=Choice(["items", "whole"]),
    help="Whether an array in F stands for its items, or is one entry.",
)
@click.option(
    "--attach",
    metavar="FILE",
    type=FILE,
    multiple=True,
    help="Attach a file to VALUE; - is stdin. Repeat it for more.",
)
@click.option("--public", is_flag=True, help="Let anyone read a new log, for good.")
@_expect_option("value")
@force_option
def append(
    app: App,
    log: str,
    value: str | None,
    file: str | None,
    arrays: str | None,
    attach: tuple[str, ...],
    public: bool,
    expect: int | None,
    force: bool,
) -> None:
    """Add JSON values to one of your named logs.

    A new log is private: only you can read it, and those whom you `share` it with.
    {"$bytes": "BASE64"} stands for raw bytes.
    """
    if (value is None) == (file is None):
        raise click.UsageError("Give either VALUE or --file.")
    if arrays is not None and file is None:
        raise click.UsageError("--arrays goes with --file.")
    if attach and value is None:
        raise click.UsageError("--attach goes with one VALUE.")
    last: publishing.Appended | None = None

    def send(forms: list[Any]) -> None:
        nonlocal last
        at = expect if expect is None or last is None else last.sequence + 1
        last = app.call(publishing.append, log, forms, public=public, expect=at, force=force)

    def check(form: Any) -> None:
        values.pack(values.from_json(form))

    def cut(forms: Iterable[Any]) -> Iterator[list[Any]]:
        return map(values.to_json, logs.batches(map(values.from_json, forms)))

    if value is not None:
        forms = [values.to_json(values.from_json(parse_json(value, "the value")))]
        if attach:
            _append_files(app, log, forms, attach, (public, expect, force))
            return
        send(forms)
    elif file is not None:
        unwrap = None if arrays is None else arrays == "items"
        with app.out.progress("Appending"):
            BulkWriter(app, check, cut, send, unwrap).run(file)
        if last is None:
            raise InvalidInputError(f"{name_of(file)} holds no value; write one JSON value a line")
    assert last is not None
    _show_end(app, last)


def _contact_command(operation: AnyOperation, done: str) -> click.Command:
    def contact(app: App, feed: str, **flags: bool) -> None:
        message = app.call(operation, feed=feed, **flags)
        app.out.result(message, f"{done} {app.name(ids.parse_feed_id(feed))}.")

    contact.__doc__ = operation.function.__doc__
    declared = force_option(contact)
    if "private" in operation.parameters:
        text = "Encrypt it to yourself. Others do not learn of it, or act on it."
        declared = click.option("--private", is_flag=True, help=text)(declared)
    return command(operation.name)(click.argument("feed", type=WHOLE_FEED)(declared))


follow = _contact_command(publishing.follow, "Following")
unfollow = _contact_command(publishing.unfollow, "No longer following")
block = _contact_command(publishing.block, "Blocked")
unblock = _contact_command(publishing.unblock, "Unblocked")


@command()
@click.argument("feeds", nargs=-1, metavar="[FEED]...", type=WHOLE_FEED_OR_LOG)
@feeds_file_option
@click.option("--log", metavar="NAME", type=LOG, help="Fetch this log of each feed.")
@click.option(
    "--keep", metavar="N", type=click.IntRange(1), help="Hold only about the log's last N entries."
)
@click.option("--stop", is_flag=True, help="End an earlier request. What is held stays.")
def request(
    app: App,
    feeds: tuple[str, ...],
    file: str | None,
    log: str | None,
    keep: int | None,
    stop: bool,
) -> None:
    """Fetch feeds, or one log of each, with no public follow."""
    wanted = feeds_given(feeds, file)
    app.call(publishing.request, feeds=wanted, log=log, keep=keep, stop=stop)
    what = ("" if log is None else f"the log {log} of ") + count(len(wanted), "feed")
    app.out.say(f"No longer requesting {what}." if stop else f"Requested {what}.")


def _append_files(
    app: App,
    log: str,
    forms: list[Any],
    names: Sequence[str],
    options: tuple[bool, int | None, bool],
) -> None:
    with ExitStack() as stack, app.out.progress("Attaching"):
        given = [stack.enter_context(files.source(name)) if name == "-" else name for name in names]
        body = attachments.files_body(log, forms, sources_of(given), *options)
        last = app.call(attachments.append_files, body)
    _show_end(app, publishing.Appended(last.log, last.sequence))
    show_attachments(last, app)


def _show_end(app: App, end: publishing.Appended) -> None:
    app.out.result(end, f"The log {end.log} now ends at {end.sequence:,}.")


def _publish_file(app: App, file: str, expect: int | None, force: bool) -> None:
    rehearser, previous = Identity.generate(), bytes(32)
    # The own id may be among a content's recipients. A home that is new has none yet.
    me = read_secret(app.home.secret).id if app.home.secret.exists() else rehearser.id

    def check(content: object) -> None:
        classic.create(rehearser, previous, 2, sealing.sealed(me, content), now_ms())

    def cut(contents: Iterable[Any]) -> Iterator[list[Any]]:
        rest = iter(contents)
        return iter(lambda: list(islice(rest, BATCH_CONTENTS)), [])

    def send(contents: list[Any]) -> None:
        at = None if expect is None else expect + writer.sent
        for message in app.call(publishing.publish_many, contents=contents, expect=at, force=force):
            app.out.result(message)

    writer = BulkWriter(app, check, cut, send, unwrap_arrays=True)
    with app.out.progress("Publishing"):
        writer.run(file)
    app.out.say(f"Published {count(writer.sent, 'message')}.")
