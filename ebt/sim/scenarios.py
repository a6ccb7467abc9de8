"""Every scenario by name, and one plain function that runs any of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ebt_node import spelling
from ebt_node.errors import InvalidInputError
from ebt_node.sim.broadcast import BroadcastSettings, CompareSettings, run_broadcast, run_compare
from ebt_node.sim.burst import BurstSettings, run_burst
from ebt_node.sim.fleet.scenario import check_fleet, run_fleet
from ebt_node.sim.fleet.settings import FleetSettings
from ebt_node.sim.membership import SwarmSettings, run_membership
from ebt_node.sim.progress import Progress
from ebt_node.sim.replication import ReplicationSettings, run_replication
from ebt_node.sim.schedules import SchedulesSettings, check_schedules, run_schedules
from ebt_node.sim.settings import build
from ebt_node.sim.sybil import SybilSettings, run_sybil

_BROADCAST_KEYS = ("delivered", "expected", "sent", "bytes", "redundancy", "last_hop", "latency_ms")
_FLEET_KEYS = ("delivered", "expected", "receipt_ms", "bytes")


@dataclass(frozen=True)
class Scenario:
    """One subcommand of `ebt-node sim`."""

    settings: type  # A dataclass, as `ebt_node.sim.settings` describes.
    run: Callable[[Any, Progress], dict[str, Any]]  # The result must be plain JSON.
    json_keys: tuple[str, ...] = ()  # If any are given, `--json` prints these alone.
    # Raises if the results, once printed, should fail the command.
    check: Callable[[dict[str, Any]], None] = lambda results: None


SCENARIOS: dict[str, Scenario] = {
    "broadcast": Scenario(BroadcastSettings, run_broadcast, _BROADCAST_KEYS),
    "burst": Scenario(BurstSettings, run_burst),
    "compare": Scenario(CompareSettings, run_compare),
    "fleet": Scenario(FleetSettings, run_fleet, _FLEET_KEYS, check_fleet),
    "membership": Scenario(SwarmSettings, run_membership),
    "replication": Scenario(ReplicationSettings, run_replication),
    "schedules": Scenario(SchedulesSettings, run_schedules, check=check_schedules),
    "sybil": Scenario(SybilSettings, run_sybil),
}


def settings_for(scenario_name: str, /, **settings: object) -> object:
    """Check settings without running anything. A value may be given as text."""
    if scenario_name not in SCENARIOS:
        raise InvalidInputError(
            f"there is no scenario {scenario_name!r}; {spelling.cure(scenario_name, SCENARIOS)}"
        )
    return build(SCENARIOS[scenario_name].settings, settings)


def run(scenario_name: str, /, **settings: object) -> dict[str, Any]:
    """The results of one run. The same settings always give the same results."""
    checked = settings_for(scenario_name, **settings)
    return SCENARIOS[scenario_name].run(checked, lambda share: None)
