"""`ebt-node demo`: four real peers on this machine, and a check of each thing that they show."""

import itertools
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command

STAY_POST_SECONDS = 3.0


@command()
@click.option("--stay", is_flag=True, help="Then keep the peers up, and link to a dashboard.")
def demo(app: App, stay: bool) -> None:
    """Watch four local peers replicate, block and heal.

    They use a temporary folder, loopback, and a network key of their own.
    """
    from ebt_node.cli.demo.screen import Screen
    from ebt_node.cli.demo.story import Story
    from ebt_node.web.operations import signing_in

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ebt-node-demo-")))
        screen = Screen(app.out)
        story = Story(folder, screen, stack)
        story.tell()
        if not stay:
            screen.farewell()
            return
        with suppress(KeyboardInterrupt):
            screen.staying(story.relay.call(signing_in.sign_in_link)["url"], folder)
            for turn, peer in enumerate(itertools.cycle((story.alice, story.bob)), 1):
                time.sleep(STAY_POST_SECONDS)
                peer.post(f"Still here ({turn})")
