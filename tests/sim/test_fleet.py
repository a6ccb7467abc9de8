"""The `fleet` scenario, and its bytes beside those of real nodes."""

import json

import pytest
from click.testing import CliRunner

from ebt_node.cli.sim import sim
from ebt_node.errors import InvalidInputError
from ebt_node.node.logs import receipt_signer, retention
from ebt_node.node.replication.ebt_session import SEND_BYTES
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.sim.fleet import device, fleet, headquarters
from ebt_node.sim.fleet.records import LOG, id_for, value_of
from ebt_node.sim.fleet.settings import FleetSettings
from ebt_node.sim.scenarios import run

EVEN = {"min_latency": 0.05, "max_latency": 0.05, "cut": 0}


def test_every_entry_is_receipted_and_trimmed_whatever_the_links_do():
    links = {"cut": 0.4, "loss": 0.05, "bandwidth": 5000, "relay_bandwidth": 100_000}
    results = run("fleet", devices=60, relays=4, online=0.2, period=200, **links)
    figures = [results[name] for name in ("expected", "delivered", "receipted", "trimmed")]
    assert figures == [600] * 4
    assert results["connections"] > run("fleet", devices=60, online=0.2, period=200)["connections"]


def test_nothing_is_trimmed_if_the_exchange_carries_no_receipt(monkeypatch):
    monkeypatch.setattr(ReceiptExchange, "offered", lambda self, frame: [])
    results = run("fleet", devices=3)
    assert (results["delivered"], results["receipted"], results["trimmed"]) == (30, 0, 0)
    assert results["receipt_ms"] == {"p50": None, "p99": None}


def test_a_cut_always_breaks_its_sync_and_a_fleet_that_does_not_finish_fails_the_command():
    narrow = {"devices": 2, "entries": 1, "size": 20_000, "bandwidth": 5000}
    results = run("fleet", **narrow, cut=1)
    assert (results["sync_ms"]["p50"], results["trimmed"], results["connections"]) == (None, 0, 200)
    failed = CliRunner().invoke(sim, "fleet --devices 1 --entries 2 --cut 1 --json")
    assert "2 entries were still not trimmed" in str(failed.exception)


def test_a_run_lasts_as_long_as_its_lines_need_and_counts_the_connections():
    results = run("fleet", devices=5, online=1, period=0.001, delay=0, relay_bandwidth=3)
    assert (results["trimmed"], results["most_connections_at_a_relay"]) == (50, 6)


def test_the_delays_of_one_device_are_those_worked_out_by_hand():
    """Two links of 50 ms each way. An entry of 10,000 bytes fills its line for a second."""
    results = run("fleet", devices=1, online=1, size=10_000, bandwidth=10_000, **EVEN)
    assert results["delivery_ms"]["p50"] == pytest.approx(1100, abs=50)
    assert results["receipt_ms"]["p50"] == pytest.approx(1200, abs=90)


def test_a_device_costs_the_same_in_a_larger_fleet():
    small, large = (run("fleet", devices=count, delay=0, **EVEN) for count in (30, 300))
    assert large["bytes"] / 300 == pytest.approx(small["bytes"] / 30, rel=0.02)


def test_the_command_prints_json_and_the_same_seed_gives_the_same_run(tmp_path):
    def invoke(seed):
        trace = tmp_path / "trace.txt"
        words = f"fleet --devices 5 --relays 2 --json --seed {seed} --trace {trace}"
        return json.loads(CliRunner().invoke(sim, words).output), trace.read_text()

    results, trace = invoke(1)
    assert set(results) == {"delivered", "expected", "receipt_ms", "bytes"}
    assert results["delivered"] == 50 and set(results["receipt_ms"]) == {"p50", "p99"}
    assert "MESSAGES device1 1..3" in trace
    assert invoke(1) == (results, trace) != invoke(2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"devices": 0}, "devices is 0"),
        ({"relays": 0}, "relays is 0"),
        ({"period": 0}, "period is 0"),
        ({"online": "nan"}, "online is nan"),
        ({"relay_bandwidth": 0}, "relay_bandwidth is 0"),
        ({"devices": 10**6, "relays": 9}, "relays is 10,000,100"),
        ({"period": 0.001}, "syncs is 60,000,204"),
        ({"devices": 60_000, "cut": 1}, "syncs is 6,060,000"),
        ({"devices": 10_000, "size": 10**6}, "size is 200,000,000,000"),
        ({"size": 1 << 20}, "size is 1048576"),
    ],
)
def test_bad_settings_are_refused_before_the_run(settings, cause):
    with pytest.raises(InvalidInputError, match=cause):
        run("fleet", **settings)


def test_the_model_keeps_the_nodes_own_pauses():
    assert headquarters.SIGNING_PAUSE_SECONDS == receipt_signer.PAUSE_SECONDS
    assert device.TRIMMING_PAUSE_SECONDS == retention.PAUSE_SECONDS
    assert fleet.TURN_BYTES == SEND_BYTES


async def real_device(nodes, others):
    hq = await nodes.start(listen=None, members_of="me", logs="*")
    relay = await nodes.start(members_of=hq.id, logs="*")
    member = await nodes.start(listen=None)
    for id in (relay.id, member.id, *(id_for(f"other{n}") for n in range(others))):
        await hq.follow(id)
    await hq.sync(relay.address)
    await member.share(LOG, hq.id)
    await member.retain(LOG, until_held_by=hq.id)
    return hq, relay, member


async def test_a_real_first_sync_moves_the_models_bytes_whatever_the_size_of_the_fleet(nodes):
    plan = FleetSettings(devices=200, entries=5, delay=0, **EVEN)
    model = fleet.Fleet(plan.network(), plan)
    model.link_servers()
    model.start_devices()
    model.network.crash(fleet.HEADQUARTERS)
    model.network.clock.run_until(lambda: model.syncs, 2 * plan.period)
    assert model.visits == 1

    _, relay, member = await real_device(nodes, others=plan.devices - 1)
    for _ in range(plan.entries):
        await member.append(LOG, value_of(plan.size))
    synced = await member.sync(relay.address)
    assert sum(model.network.bytes_moved(one.node) for one in model.devices) == pytest.approx(
        synced.bytes_in + synced.bytes_out, rel=0.1
    )


async def test_real_entries_and_their_receipts_move_the_models_bytes(nodes):
    entries, size = 20, 2000
    model = run("fleet", devices=1, online=1, entries=entries, size=size, delay=0.3, **EVEN)

    hq, relay, member = await real_device(nodes, others=0)
    for node in (hq, member):
        await node.connect(relay.address)
    for _ in range(entries):
        await member.held_by(await member.append(LOG, value_of(size)), by=hq.id)
    real = sum(peer.bytes_in + peer.bytes_out for peer in await relay.peers())
    assert model["bytes"] == pytest.approx(real, rel=0.1)
