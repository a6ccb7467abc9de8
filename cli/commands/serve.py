"""Running the node."""

import asyncio
import signal
from typing import Any

import click

from ebt_node.cli.app import TURN_SECONDS, App
from ebt_node.cli.command import command
from ebt_node.errors import HomeBusyError
from ebt_node.node import config
from ebt_node.node.api import Node

DEFAULT_LISTEN = f"0.0.0.0:{config.DEFAULT_PORT}"


@command()
@click.option("--listen", metavar="H:P", help=f"For SSB peers.  [default: {DEFAULT_LISTEN}]")
@click.option("--http", metavar="H:P", help="For the HTTP API and the dashboard.")
@click.option("--libp2p", metavar="H:P", help="For libp2p peers.  [default: nowhere]")
@click.option("--external", metavar="H[:P]", help="The address to give out, if it differs.")
@click.option("--connect", metavar="ADDRESS", multiple=True, help="Stay connected to this peer.")
@click.option("--join", metavar="ADDRESS", multiple=True, help="Join this peer's swarm.")
@click.option("--hops", metavar="N", type=int, help="Fetch feeds this far away.  [default: 2]")
@click.option("--logs", metavar="PATTERN", multiple=True, help="Also fetch these named logs.")
@click.option("--router", metavar="NAME", help="For topics.  [default: gossipsub]")
@click.option("--lan/--no-lan", default=None, help="Find peers on the local network.")
def serve(app: App, **flags: Any) -> None:
    """Run the peer until SIGINT or SIGTERM. Port 0 picks a free port."""
    given = app.options | {name: value for name, value in flags.items() if value not in (None, ())}
    settings = config.load(app.home.config, given)
    if app.is_served():
        raise HomeBusyError(f"a node is already serving {app.home.path}; stop it first")
    asyncio.run(_serve(app, settings, given))


async def _serve(app: App, settings: config.Config, given: dict[str, Any]) -> None:
    from ebt_node.web.server import serving

    stop = asyncio.Event()
    node = Node(
        app.home.path,
        listen=settings.listen or DEFAULT_LISTEN,
        libp2p=settings.libp2p,
        lan=settings.lan,
        wait=TURN_SECONDS,
        settings=given,
    )
    async with node, serving(node, app.home, settings.http) as url:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        app.announce_identity(node)
        libp2p = getattr(node, "libp2p_address", None) if settings.libp2p else None
        ready = {"id": node.id, "address": node.address, "http": url, "libp2p": libp2p}
        app.out.result(ready)
        app.out.fields({name: value for name, value in ready.items() if value})
        await stop.wait()
