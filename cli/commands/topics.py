"""Live topics, through the running node."""

import base64
import os

import click

from ebt_node.cli import files
from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.output import count
from ebt_node.cli.parameters import FILE
from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.pubsub import MAX_DATA_BYTES
from ebt_node.web.operations import topics as operations


@command()
@click.argument("topic")
@click.option(
    "--count", "limit", metavar="N", type=click.IntRange(1), help="Exit after N messages."
)
def subscribe(app: App, topic: str, limit: int | None) -> None:
    """Print a topic's messages as they arrive."""
    app.feeds_shown = lambda line: [line["from"]] if line.get("from") else []

    def show(line: operations.TopicLine) -> None:
        if "missed" in line:
            app.out.note(f"Missed {count(line['missed'], 'message')} by reading too slowly.")
        app.out.result(line, None if app.out.as_json else _for_people(app, line))

    app.stream(operations.subscribe, show, topic=topic, count=limit)


@command()
@click.argument("topic")
@click.argument("text", required=False)
@click.option("--file", metavar="F", type=FILE, help="Send this file as one message; - is stdin.")
@click.option(
    "--min-peers",
    metavar="N",
    type=click.IntRange(0),
    default=0,
    help="First wait until N subscribers are known.",
)
@click.option("--timeout", metavar="S", type=float, help="Wait for them this long (30).")
def broadcast(
    app: App, topic: str, text: str | None, file: str | None, min_peers: int, timeout: float | None
) -> None:
    """Send a message to a topic's subscribers.

    It fails if no peer and no subscriber on this node got the message.
    """
    if (text is None) == (file is None):
        raise click.UsageError("Give either TEXT or --file.")
    data = base64.b64encode(_read(file or "") if text is None else os.fsencode(text)).decode()
    seconds = operations.WAIT_SECONDS if timeout is None else timeout
    sent = app.call(operations.broadcast, topic, data=data, min_peers=min_peers, timeout=seconds)
    if sent.peers:
        app.out.result(sent, f"Sent to {count(sent.peers, 'peer')}.")
    elif sent.subscriptions:
        app.out.result(sent)
        app.out.note("Only subscribers on this node got it. To wait for a peer, add --min-peers 1.")
    else:
        app.out.result(sent)
        raise NetworkError(
            "nobody got the message, since no peer took it and nothing here subscribes to"
            f" {topic!r}; to wait for a subscriber, add --min-peers 1"
        )


@command()
def topics(app: App) -> None:
    """List the running node's topics, with their links."""
    found = app.call(operations.topics)
    if app.out.as_json:
        for topic in found:
            app.out.result(topic)
    elif found:
        app.out.table(
            ("topic", "subscriptions", "eager links", "lazy links"),
            [(t.topic, t.subscriptions, len(t.eager), len(t.lazy)) for t in found],
        )
    else:
        app.out.say("No topics. With `ebt-node serve` running, try `ebt-node subscribe TOPIC`.")


def _for_people(app: App, line: operations.TopicLine) -> str:
    sender = "(unsigned)" if line["from"] is None else app.name(line["from"])
    return f"{sender}: {line['text']}" if "text" in line else f"{sender} (base64): {line['data']}"


def _read(name: str) -> bytes:
    data = b""
    with files.source(name) as file:
        while chunk := file.read(MAX_DATA_BYTES):
            data += chunk
            if len(data) > MAX_DATA_BYTES:
                raise InvalidInputError(
                    f"the message is over the limit of {MAX_DATA_BYTES:,} bytes;"
                    " send it in smaller parts"
                )
    return data
