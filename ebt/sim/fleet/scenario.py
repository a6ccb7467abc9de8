"""Runs a fleet, and sums it up."""

import re
from collections.abc import Sequence
from typing import Any

from ebt_node.errors import EbtError
from ebt_node.sim.fleet import wire
from ebt_node.sim.fleet.fleet import HEADQUARTERS, Fleet
from ebt_node.sim.fleet.settings import MAX_LAST_SYNCS, FleetSettings
from ebt_node.sim.progress import Progress, run_with_progress
from ebt_node.sim.replicas import describe
from ebt_node.sim.tally import latency_summary
from ebt_node.sim.trace import open_trace


def run_fleet(settings: FleetSettings, progress: Progress) -> dict[str, Any]:
    expected = settings.devices * settings.entries
    with open_trace(settings.trace, _describe) as trace:
        fleet = Fleet(settings.network(trace), settings)
        fleet.link_servers()
        fleet.start_devices()
        clock = fleet.network.clock
        seconds = 4 * settings.period + settings.entries * settings.delay
        while not clock.is_idle():
            run_with_progress(clock, seconds, lambda _: progress(len(fleet.receipts) / expected))
            seconds *= 2
    relays = fleet.servers[1:]
    device_bytes = sum(fleet.network.bytes_moved(device.node) for device in fleet.devices)
    return {
        "seed": settings.seed,
        "devices": settings.devices,
        "relays": settings.relays,
        "expected": expected,
        "delivered": len(fleet.deliveries),
        "receipted": len(fleet.receipts),
        "trimmed": sum(map(fleet.trimmed, fleet.devices)),
        "delivery_ms": _delays(fleet.deliveries),
        "receipt_ms": _delays(fleet.receipts),
        "connections": fleet.visits,
        "most_connections_at_a_relay": max(relay.most_connections for relay in relays),
        "sync_ms": _delays(fleet.syncs),
        "bytes": fleet.network.counters["bytes"],
        "bytes_in_and_out": {
            "device": round(device_bytes / settings.devices),
            "busiest_relay": max(fleet.server_bytes(relay.node) for relay in relays),
            "headquarters": fleet.server_bytes(HEADQUARTERS),
        },
    }


def check_fleet(results: dict[str, Any]) -> None:
    if left := results["expected"] - results["trimmed"]:
        raise EbtError(
            f"{left:,} entries were still not trimmed {MAX_LAST_SYNCS} syncs after the last was"
            " written, and the delays leave them out; lower cut, or raise period or the bandwidths"
        )


def _delays(seconds: Sequence[float]) -> dict[str, float | None]:
    return {name: ms for name, ms in latency_summary(seconds).items() if name != "max"}


def _describe(write: wire.Write) -> str:
    match write:
        case wire.FeedFrames(frames):
            text = "; ".join(map(describe, frames))
        case wire.ReceiptFrames(frames):
            text = "; ".join(type(frame).__name__.upper() for frame in frames)
        case _:
            text = type(write).__name__.upper()
    return re.sub(r"@(\w+)\++A=\.ed25519", r"\1", text)
