"""Sending and reading encrypted messages."""

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command, common_options
from ebt_node.cli.inputs import content_given
from ebt_node.cli.output import when
from ebt_node.cli.parameters import WHOLE_FEED, after_option, force_option
from ebt_node.cli.wording import feeds_in, gist
from ebt_node.node.feeds.change_reader import PrivateMessage
from ebt_node.web.operations import private as operations


@click.group()
@common_options
def private() -> None:
    """Send and read encrypted messages."""


@command("send", group=private)
@click.argument("text", required=False)
@click.option(
    "--to",
    metavar="FEED",
    type=WHOLE_FEED,
    multiple=True,
    required=True,
    help="A reader; up to six.",
)
@click.option("--content", metavar="JSON", help="Any content, in place of a post.")
@force_option
def send_private(
    app: App, text: str | None, to: tuple[str, ...], content: str | None, force: bool
) -> None:
    """Publish a message that only you and its recipients can read."""
    if (text is None) == (content is None):
        raise click.UsageError("Give either TEXT or --content.")
    message = app.call(operations.publish_private, list(to), content_given(text, content), force)
    app.out.result(message, f"Published {message.id} as {message.sequence}.")


@command("read", group=private)
@after_option
@click.option("--live", is_flag=True, help="Then wait for new ones.")
def read_private(app: App, after: str | None, live: bool) -> None:
    """Print the private messages that you can read, in the order that they arrived."""
    people, shown = not app.out.as_json, 0
    app.feeds_shown = lambda item: [item.message.author, *feeds_in(item.content)]

    def show(item: PrivateMessage) -> None:
        nonlocal shown
        shown += 1
        app.out.result(item)
        if people:
            author, what = app.name(item.message.author), gist(item.content, app)
            app.out.say(f"{when(item.message.timestamp)}  {author}  {what}")

    app.stream(operations.read_private, show, after=after, live=live)
    if people and not shown:
        app.out.note("No private message that you can read is held.")
