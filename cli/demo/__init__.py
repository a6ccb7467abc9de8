"""`ebt-node demo`: four real peers on this machine, and a check of each thing that they show."""

import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command

if TYPE_CHECKING:
    from ebt_node.cli.demo.screen import Screen
    from ebt_node.cli.demo.story import Story


@command()
@click.option("--stay", is_flag=True, help="Then keep the peers up, and link to a dashboard.")
def demo(app: App, stay: bool) -> None:
    """Watch four local peers replicate, keep a log private, block and heal.

    They use a temporary folder, loopback, and a network key of their own.
    """
    from ebt_node.cli.demo.screen import Screen
    from ebt_node.cli.demo.story import Story

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ebt-node-demo-")))
        screen = Screen(app.out)
        story = Story(folder, screen, stack)
        story.tell()
        if not stay:
            screen.farewell()
            return
        with suppress(KeyboardInterrupt):
            _stay(story, screen, folder)


def _stay(story: "Story", screen: "Screen", folder: Path) -> None:
    import asyncio

    from ebt_node.cli.demo.crowd import bustle

    async def run() -> None:
        if task := asyncio.current_task():
            for number in (signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await bustle(story.relay, lambda: screen.staying(link, folder))

    link = story.relay.sign_in_link()
    asyncio.run(run())
