"""Connections, syncing, and how far along the node is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated, Any, NamedTuple

from ebt_node.config.settings import MAX_HOPS
from ebt_node.errors import NetworkError
from ebt_node.node.maintenance.status import PeerInfo, Status
from ebt_node.node.replication.catch_up import SyncResult
from ebt_node.node.rooms.attendance import RoomInfo
from ebt_node.replication.fetching import Progress
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.web import json_codec
from ebt_node.web.operation import SOCKET_ONLY, Call, Needs, operation
from ebt_node.web.roles import Role
from ebt_node.web.schema import Between

Address = Annotated[
    str, "An SSB address such as `net:HOST:PORT~shs:KEY`, an alias, or a multiaddr."
]


class Addresses(NamedTuple):
    id: str
    # None where the node does not listen.
    address: str | None
    ws_address: str | None
    libp2p_address: str | None


@operation(SOCKET_ONLY, Needs.SERVER)
async def addresses(call: Call) -> Addresses:
    """Who the node is, and where peers can dial it."""
    address = ws_address = libp2p_address = None
    with suppress(NetworkError):
        address = call.node.address
    with suppress(NetworkError):
        ws_address = call.node.ws_address
    with suppress(NetworkError):
        libp2p_address = call.node.libp2p_address
    return Addresses(call.node.id, address, ws_address, libp2p_address)


@operation("GET /api/status", Needs.READER, role=Role.DASHBOARD)
async def status(call: Call) -> Status:
    """What the node holds, and how far it is with catching up."""
    return await call.node.status()


@operation(SOCKET_ONLY, Needs.READER)
async def stored_status(call: Call) -> Status:
    """As `status`, from the store alone. Its peers and progress say nothing of another process."""
    from ebt_node.node.wiring import up_to_date  # A caller of `serve` need not load it.

    async with up_to_date(call.services) as services:
        return await services.status.status()


@operation("GET /api/peers", Needs.READER, role=Role.DASHBOARD)
async def peers(call: Call) -> list[PeerInfo]:
    """The peers that are connected, then those that are being dialled."""
    return await call.node.peers()


@operation("GET /api/rooms", Needs.READER, role=Role.DASHBOARD)
async def rooms(call: Call) -> list[RoomInfo]:
    """The rooms that the node attends, each with the others who are there."""
    return await call.node.rooms()


@operation("POST /api/connect", Needs.SERVER)
async def connect(call: Call, address: Address) -> PeerInfo:
    """Dial a peer, and dial it again whenever the connection is lost."""
    with _dialling(address):
        return await call.node.connect(address)


@operation("POST /api/disconnect", Needs.SERVER)
async def disconnect(call: Call, peer: Annotated[str, "A feed id or a libp2p peer id."]) -> None:
    """Hang up on a peer, and stop dialling it."""
    await call.node.disconnect(peer)


@operation("POST /api/sync", Needs.WRITER)
async def sync(
    call: Call,
    address: Address,
    timeout: Annotated[float, "Fail after this many seconds with no progress."] = 30,
    hops: Annotated[int | None, "Fetch feeds this far away.", Between(0, MAX_HOPS)] = None,
    logs: Annotated[list[str] | None, "Patterns of named logs to fetch too."] = None,
    on_progress: Callable[[Progress], object] | None = None,
) -> SyncResult:
    """Replicate both ways until level with a peer.

    `hops` and `logs` add to the node's own settings, for as long as this takes.
    """
    own_hops = call.services.present_config().hops
    if hops is not None and hops < own_hops:
        call.notice(f"The running node goes on fetching within {own_hops} hops.")
    with _dialling(address), ExitStack() as stack:
        if logs or (hops or 0) > own_hops:
            stack.enter_context(call.services.scheduling.widened(hops or 0, logs or ()))
        was_held = call.services.guard.is_held(call.node.id)
        result = await call.node.sync(address, timeout=timeout, on_progress=on_progress)
    if was_held and not call.services.guard.is_held(call.node.id):
        call.notice("Peers have confirmed your feed, so publishing is no longer held.")
    return result


@operation(SOCKET_ONLY, Needs.SERVER)
async def caught_up(call: Call, peer: str, timeout: float) -> None:
    await call.node.caught_up(peer, timeout=timeout)


@operation(SOCKET_ONLY, Needs.SERVER)
async def held_by(
    call: Call, message: dict[str, Any], peers: int, by: list[str] | None, timeout: float | None
) -> list[str]:
    found = json_codec.decoder(Message | Entry)(message)
    return await call.node.held_by(found, peers, by=by, timeout=timeout)


@operation(SOCKET_ONLY, Needs.SERVER)
async def progress(call: Call) -> Progress:
    return call.node.progress()


@contextmanager
def _dialling(address: str) -> Iterator[None]:
    """The address of a node that listens everywhere works only on its own machine."""
    try:
        yield
    except NetworkError as error:
        if "net:0.0.0.0:" not in address:
            raise
        raise NetworkError(
            f"{error}; if the peer is on another machine, put its name or IP in place of 0.0.0.0"
        ) from None
