"""Connections, syncing, and how far along the node is."""

from dataclasses import asdict

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.output import count, safe, size, without_empty
from ebt_node.cli.parameters import PEER, hops_option, logs_option
from ebt_node.config.settings import split_list
from ebt_node.errors import HomeBusyError
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.netproto.ssb.room_links import parse_link
from ebt_node.node.maintenance.status import PeerInfo
from ebt_node.replication.fetching import Progress
from ebt_node.web.operations import network, overview, reading


@command()
@click.argument("address")
@click.option(
    "--timeout", metavar="S", default=30.0, help="Fail after this long with no progress (30)."
)
@hops_option
@logs_option
def sync(app: App, address: str, timeout: float, hops: int | None, logs: tuple[str, ...]) -> None:
    """Replicate both ways with a peer until level, then exit."""
    app.options["hops"] = hops

    def advance(at: Progress) -> None:
        app.out.advance(at.current - at.start, at.total - at.start)

    with app.out.progress("Syncing"):
        done = app.call(network.sync, address, timeout, hops, list(split_list(*logs)), advance)
    app.out.result(
        without_empty(asdict(done), "unconfirmed", "refused", "missing"),
        f"Received {count(done.received, 'message')} and sent {done.sent:,}"
        f" in {done.seconds:.2f} s"
        f" ({size(done.bytes_in)} in, {size(done.bytes_out)} out).",
    )
    for sentence in (*done.refused, *done.missing):
        app.out.note(f"Note: {sentence}.")
    if done.unconfirmed:
        unsure = count(done.unconfirmed, "message")
        app.out.note(f"Note: this peer has no way to say whether it stored {unsure}.")
    if not (app.out.as_json or done.received or done.sent or parse_link(address)):
        peer = parse_addresses(address)[0].id
        first: list[object] = []
        app.stream(reading.read, first.append, peer, limit=1)
        # A node with logs need not follow the relay that carries them.
        if not (first or app.call(network.stored_status).logs):
            app.out.say(f"A node fetches what it follows. For this peer: `ebt-node follow {peer}`.")


@command()
@click.argument("address")
def connect(app: App, address: str) -> None:
    """Have the running node dial a peer, and keep it connected."""
    peer = app.call(network.connect, address=address)
    way = f" through the room {app.name(peer.room)}" if peer.room else ""
    app.out.result(peer, f"Connected to {app.name(peer.id)}{way}.")
    if not app.out.as_json and any(room.id == peer.id for room in app.call(network.rooms)):
        app.out.say("It is a room, and this node attends it. See `ebt-node rooms`.")


@command()
@click.argument("feed", type=PEER)
def disconnect(app: App, feed: str) -> None:
    """Have the running node hang up on a peer, and stop dialling it."""
    app.call(network.disconnect, peer=feed)
    app.out.say("Disconnected.")


@command()
def peers(app: App) -> None:
    """List the peers that are connected or being dialled."""
    found = app.call(network.peers)
    if app.out.as_json:
        for peer in found:
            app.out.result(peer)
    elif found:
        rows = [(p.id, app.bare_name(p.id) or "", _state(p), p.received, p.sent) for p in found]
        app.out.table(("peer", "name", "state", "in", "out"), rows)
        for peer in found:
            if peer.error:
                app.out.say(f"{app.name(peer.id)}: {peer.error}")
    else:
        app.out.say("No peers. With `ebt-node serve` running, try `ebt-node connect ADDRESS`.")


@command()
def rooms(app: App) -> None:
    """List the rooms that the running node attends, and who is there."""
    found = app.call(network.rooms)
    for room in found:
        app.out.result(room)
        app.out.fields({"room": room.id, "address": room.address, "dial you at": room.tunnel})
        for attendant in room.attendants:
            app.out.say(f"  {attendant}  {safe(app.bare_name(attendant) or '')}".rstrip())
        if not room.attendants:
            app.out.say("  Nobody else is there.")
    if not found:
        app.out.say("No rooms. With `ebt-node serve` running, try `ebt-node connect ROOM`.")


@command()
def status(app: App) -> None:
    """Show what the node holds, and how far it is with catching up."""
    peers: int | None
    progress: Progress | None
    try:
        state = app.call(network.status)
        peers, progress = state.peers, state.progress
    except HomeBusyError:  # An app or another command has the home, and cannot be asked.
        state = app.call(network.stored_status)
        peers, progress = None, None
        state.warnings.append("another program runs this node, so its peers are not known here")
    if app.out.as_json:
        app.out.result(asdict(state) | {"peers": peers, "progress": progress})
        return
    missing = progress and progress.total - progress.current
    members = {"members": state.members, "members of": state.members_of} if state.members_of else {}
    if members and app.is_served():
        members["silent"] = app.call(overview.list_members, limit=1).states["silent"]
    app.out.fields(
        {
            "id": state.id,
            "home": app.home.path,
            "serving": state.address or app.is_served(),
            "feeds": state.feeds,
            "logs": state.logs,
            "messages": state.messages,
            "peers": peers,
            **members,
            "forks": state.forks,
            "to fetch": count(missing, "message") if missing else "nothing known",
        }
    )
    for warning in state.warnings:
        app.out.say(f"Warning: {warning}")


def _state(peer: PeerInfo) -> str:
    if peer.protocol == "room" and peer.state == "connected":
        return "tunnels only"
    return f"{peer.state}, by room" if peer.room else peer.state
