"""Runs a fleet, and sums it up."""

import re
from collections.abc import Sequence
from typing import Any

from ebt_node.sim.fleet import wire
from ebt_node.sim.fleet.fleet import HEADQUARTERS, Fleet
from ebt_node.sim.fleet.settings import FleetSettings
from ebt_node.sim.progress import Progress, run_with_progress
from ebt_node.sim.replicas import describe
from ebt_node.sim.tally import latency_summary
from ebt_node.sim.trace import open_trace

# After its last entry, a device has about this many syncs, or this long, to get its receipts.
_LAST_SYNCS = 10
_LAST_SECONDS = 3600


def run_fleet(settings: FleetSettings, progress: Progress) -> dict[str, Any]:
    expected = settings.devices * settings.entries
    with open_trace(settings.trace, _describe) as trace:
        fleet = Fleet(settings.network(trace), settings)
        fleet.link_servers()
        fleet.start_devices()
        writing = 2 * settings.period + settings.entries * settings.delay
        seconds = writing + max(_LAST_SYNCS * settings.period, _LAST_SECONDS)
        run_with_progress(
            fleet.network.clock, seconds, lambda _: progress(len(fleet.receipts) / expected)
        )
    relays = range(1, len(fleet.servers))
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
        "most_connections_at_a_relay": fleet.most_connections,
        "sync_ms": _delays(fleet.syncs),
        "bytes": fleet.network.counters["bytes"],
        "bytes_in_and_out": {
            "device": round(fleet.traffic[None] / settings.devices),
            "busiest_relay": max(fleet.traffic[relay] for relay in relays),
            "headquarters": fleet.traffic[HEADQUARTERS],
        },
    }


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
