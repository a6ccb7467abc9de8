"""Running the node."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from ebt_node.cli.app import TURN_SECONDS, App
from ebt_node.cli.command import command
from ebt_node.cli.log_output import logging_to_stderr
from ebt_node.cli.parameters import WHOLE_FEED, hops_option, logs_option, offering
from ebt_node.cli.reloading import Reloader
from ebt_node.config.pubsub_settings import ROUTERS
from ebt_node.config.settings import DEFAULT_PORT, LOG_FORMATS, LOG_LEVELS, split_list
from ebt_node.errors import HomeBusyError
from ebt_node.netproto.interfaces import is_loopback
from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.room_address import RoomAddress
from ebt_node.node.node import Node, services_of
from ebt_node.node.runtime import Tasks, log
from ebt_node.storage.files.home import HomeLock
from ebt_node.web.operations import signing_in

DEFAULT_LISTEN = f"0.0.0.0:{DEFAULT_PORT}"
# Where the system names no ceiling. macOS refuses more.
OPEN_FILES = 10_240
_LAST_STEP = "`ebt-node dashboard` shows this node in a browser. Ctrl-C stops it."


@command()
@click.option(
    "--listen", metavar="H:P", help=f"Where to listen for peers.  [default: {DEFAULT_LISTEN}]"
)
@click.option(
    "--http", metavar="H:P", help="For apps and the dashboard.  [default: 127.0.0.1:8009]"
)
@click.option("--ws", metavar="H:P", help="For peers that come by WebSocket.  [default: nowhere]")
@click.option("--libp2p", metavar="H:P", help="For libp2p peers.  [default: nowhere]")
@click.option("--external", metavar="H[:P]", help="The address to give out, if it differs.")
@click.option(
    "--connect", metavar="ADDRESS", multiple=True, help="Stay connected to this peer or room."
)
@click.option("--join", metavar="ADDRESS", multiple=True, help="Join this peer's swarm.")
@hops_option
@logs_option
@click.option(
    "--router",
    metavar="NAME",
    type=offering(ROUTERS),
    help="For topics: gossipsub (the default), episub, floodsub, meshsub or randomsub.",
)
@click.option("--lan/--no-lan", default=None, help="Find peers on the local network.")
@click.option("--room/--no-room", default=None, help="Let peers behind NAT meet here.")
@click.option(
    "--allow", metavar="FEED", type=WHOLE_FEED, multiple=True, help="Talk to these peers alone."
)
@click.option(
    "--members-of", metavar="FEED", type=WHOLE_FEED, help="Talk only to FEED and those it follows."
)
@click.option(
    "--log-level",
    metavar="LEVEL",
    type=offering(LOG_LEVELS),
    help="debug, info (the default), warning or error.",
)
@click.option(
    "--log-format", metavar="NAME", type=offering(LOG_FORMATS), help="text (the default) or json."
)
def serve(app: App, log_level: str | None, log_format: str | None, **flags: Any) -> None:
    """Run the peer until SIGINT or SIGTERM.

    Port 0 picks a free port. Each flag overrides the same setting in the home's config.toml.
    SIGHUP reloads `allow`, `members_of` and `connect` from that file, and the certificate for wss.
    """
    import uvloop  # Its turns cost less than asyncio's, and a request takes several.

    hung_up = asyncio.Event()
    signal.signal(signal.SIGHUP, lambda *_: hung_up.set())  # Until the loop takes it over.
    flags["logging"] = _given({"level": log_level, "format": log_format})
    given = app.options | _given(flags)
    reloader = Reloader(app.home.config, given)
    if app.is_served():
        raise HomeBusyError(
            f"the home {app.home.path} is being served by {HomeLock(app.home).describe_holder()};"
            " stop that process, or use another home"
        )
    allow_more_open_files()
    _fill_standard_streams()
    with logging_to_stderr(reloader.started_with.logging), suppress(asyncio.CancelledError):
        uvloop.run(_serve(app, given, reloader, hung_up))


@command()
@click.option("--open/--no-open", "open_", default=True, help="Open it in a browser, if any.")
@click.option("--url", help="Where your browser reaches it, as through a proxy or an SSH tunnel.")
def dashboard(app: App, open_: bool, url: str | None) -> None:
    """Open the running node's dashboard, signed in.

    The link works once, within ten minutes.
    """
    link = app.call(signing_in.sign_in_link, url=url)
    app.out.result(link, link.url)
    has_screen = sys.platform != "linux" or not {"DISPLAY", "WAYLAND_DISPLAY"}.isdisjoint(
        os.environ
    )
    if open_ and has_screen and sys.stdout.isatty() and not app.out.as_json:
        click.launch(link.url)


async def _serve(
    app: App, given: dict[str, Any], reloader: Reloader, hung_up: asyncio.Event
) -> None:
    from ebt_node.muxrpc_api.scripts import Scripts
    from ebt_node.web.server import serving

    settings = reloader.started_with
    node = Node(
        app.home.path,
        listen=settings.listen or DEFAULT_LISTEN,
        ws=settings.ws,
        libp2p=settings.libp2p,
        lan=settings.lan,
        room=settings.room,
        wait=TURN_SECONDS,
        settings=given,
    )
    scripts = Scripts(node)
    stop, starting = asyncio.Event(), asyncio.current_task()
    _on_stop_signal(starting.cancel if starting else stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    async with node, scripts.serving(), serving(node, app.home, settings.http) as url:
        _on_stop_signal(stop.set)
        if services_of(node).opened.created:
            log.info("Made a new identity, %s, in %s", node.id, app.home.path)
        libp2p = node.libp2p_address if settings.libp2p else None
        ws = node.ws_address if settings.ws else None
        ready = {"id": node.id, "address": node.address, "http": url, "libp2p": libp2p, "ws": ws}
        app.out.result(ready)
        app.out.fields({name: value for name, value in ready.items() if value})
        members_of, addresses = settings.members_feed(node.id), services_of(node).tcp.addresses()
        if settings.room:
            app.out.say("")
            app.out.say(
                f"Others attend this room with: ebt-node invite use '{RoomAddress(addresses[0])}'"
            )
        for line in next_steps(node.id, addresses, members_of):
            app.out.say(line)
        log.info("serving at %s, with HTTP at %s", node.address, url)
        for warning in (await node.status()).warnings:
            log.warning("%s", warning)
        tasks = Tasks()
        tasks.spawn(_reload_on(hung_up, reloader, node))
        await stop.wait()
        await tasks.close()
    log.info("stopped")


async def _reload_on(hung_up: asyncio.Event, reloader: Reloader, node: Node) -> None:
    while await hung_up.wait():
        hung_up.clear()
        await reloader.reload(node)


def allow_more_open_files() -> None:
    """The usual 1,024 are fewer than strangers may take, and then the store could open none."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = OPEN_FILES if hard == resource.RLIM_INFINITY else hard
        if 0 <= soft < most:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _fill_standard_streams() -> None:
    """If one was closed, a socket would get its number, and libuv aborts on closing that."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def next_steps(feed: str, addresses: list[Address], members_of: str | None) -> list[str]:
    """What to type at a peer."""
    if members_of is not None:
        there = "here" if members_of == feed else f"at {members_of}"
        admit = "To admit one, run `ebt-node invite create` or `ebt-node follow FEED`"
        return ["", f"Only members may connect. {admit} {there}.", _LAST_STEP]
    where = "with another --home" if is_loopback(addresses[0].host) else "on another machine"
    first, *others = (f"  ebt-node sync '{address}'" for address in addresses)
    return [
        "",
        f"To fetch this feed {where}:",
        f"  ebt-node follow {feed}",
        first,
        *(["or, from this machine's other networks:", *others] if others else []),
        _LAST_STEP,
    ]


def _on_stop_signal(act: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, act)


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    """A flag for a list may be repeated, and each may hold several items."""
    return {
        name: split_list(*value) if isinstance(value, tuple) else value
        for name, value in flags.items()
        if value not in (None, ())
    }
