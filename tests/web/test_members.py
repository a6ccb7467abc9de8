"""The members of a fleet, as the dashboard's route, `explain` and the metrics all give them."""

import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ebt_node.node.node import services_of
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.node.replication import clocks
from ebt_node.storage.feeds import deletion
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers
from tests.support import commands
from tests.support.api import served
from tests.support.members import set_back, start_fleet
from tests.support.nodes import eventually, parted, post
from tests.support.receipts import LOG, extent, via, write
from tests.support.rooms import attendant, tunnel
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.twins import archive_of, twin_of

ALERTS = Path(__file__).parents[2] / "deploy" / "alerts.yml"
GUIDE = Path(__file__).parents[2] / "docs/guides/dashboard.md"


async def metrics(api):
    """By name, followed by the value of its label if it has one."""
    async with api.client.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([one.name, *one.labels.values()]): one.value for one in samples}


async def rows(api, *fields, **query):
    members = (await api.get("/api/members", **query))["members"]
    return [tuple(member[field] for field in fields) for member in members]


async def headline(node, member):
    return (await node.explain(member.id)).summary[0]


async def test_the_silent_come_first_and_each_state_has_its_headline(nodes):
    hq, relay, devices = await start_fleet(nodes, 7)
    heard, broke, gone, new, stolen, forked, online = devices
    for device in (heard, broke, gone, stolen, forked):
        await device.publish(post())
    twin = await twin_of(nodes, forked)
    for one in (forked, twin):
        await one.publish(post(id(one)), force=True)
    await hq.block(stolen.id)
    await via(relay, heard, broke, gone, forked, hq)
    await relay.import_archive(await archive_of(twin, "me"))
    await parted(relay, hq, *devices)
    services_of(relay).explainer.on_peer_failed(PeerFailed(broke.id, None, "it timed out"))
    await set_back(relay, broke, hours=3)
    await set_back(relay, gone, hours=72)
    await online.connect(relay.address)
    await online.caught_up(relay.id)

    async with served(relay) as api:
        assert await rows(api, "id", "state") == [
            (gone.id, "silent"),
            (broke.id, "silent"),
            (new.id, "never_heard"),
            (forked.id, "forked"),
            (heard.id, "heard"),
            (hq.id, "heard"),
            (online.id, "connected"),
            (stolen.id, "revoked"),
        ]
        assert await rows(api, "id", state="silent", reverse="true") == [(broke.id,), (gone.id,)]
        states, figures = (await api.get("/api/members"))["states"], await metrics(api)
    assert states == {state: figures[f"ebt_node_members {state}"] for state in states}
    assert 3 <= figures[f"ebt_node_member_silent_seconds {broke.id}"] / 3600 < 4
    assert f"ebt_node_member_silent_seconds {heard.id}" not in figures
    for member, start in (
        (gone, "Silent for 3 days: it has not connected again; look"),
        (broke, "Silent for 3 hours: it has not connected again (last error: it timed out)"),
        (new, "Never heard"),
        (forked, "Forked"),
        (heard, "Up to date as of"),
        (stolen, f"Not arriving: {hq.id} has unfollowed or blocked"),
    ):
        assert (await headline(relay, member)).startswith(start)


async def test_headquarters_hears_of_a_device_through_a_relay(nodes):
    hq, relay, (device,) = await start_fleet(nodes, 1)
    await write(device, 1)
    await via(relay, device, hq)
    await parted(hq, relay)
    assert (await headline(hq, device)).startswith("Not arriving: no peer is connected")
    await set_back(hq, device, hours=2)
    assert (await headline(hq, device)).endswith(
        "no connected peer carries it; connect to a relay."
    )
    await hq.connect(relay.address)
    await hq.caught_up(relay.id)
    assert (await headline(hq, device)).endswith(f"ask at {relay.id}.")
    await nodes.stop(hq)
    patient = await nodes.start("hq", members_of="me", logs="", settings={"silent_minutes": 180})
    summary = (await patient.explain(device.id)).summary
    assert "Silent" not in summary[
        0
    ] and f"`logs` leaves out these of its logs: {LOG}." in " ".join(summary)


async def test_lag_and_receipts_are_counted_for_each_member(nodes):
    hq, relay, (device, late) = await start_fleet(nodes, 2)
    await device.share(LOG, hq.id)
    await device.retain(LOG, until_held_by=[hq.id])
    await write(device, 2)
    await via(relay, device, hq)
    await write(device, 3)
    await via(relay, device)
    async with served(relay) as api, scripted_ebt_peer({late.id: 7}, dialled_by=relay):
        assert await rows(api, "id", "lag", sort="lag", limit=1) == [(late.id, 7)]
        assert await rows(api, "id", "unreceipted", sort="unreceipted", limit=1) == [(device.id, 3)]
        assert await rows(api, "id", search=f"{device.id[:9]}…/{LOG}") == [(device.id,)]
        assert (await metrics(api))["ebt_node_entries_unreceipted"] == 3
        log = await api.get("/api/log", feed=device.id, log=LOG)
        assert log["receipts"] == [{"reader": hq.id, "signed_to": 2, "waiting": 3}]
        assert (log["readable"], log["values"], log["readers"]) == (False, [], None)
        await via(relay, hq)
        assert (await metrics(api))["ebt_node_entries_unreceipted"] == 0


async def test_a_members_last_visit_outlasts_the_limit_on_visitors(nodes, monkeypatch):
    hq, relay, devices = await start_fleet(nodes, 2)
    await via(relay, *devices)
    await parted(relay, hq, *devices)
    committer, stranger = services_of(relay).committer, ids.feed_id(bytes(32))
    await committer.submit(
        lambda db: peers.record(db, [peers.PeerUpdate(stranger, {}, 1.0, None, None, {})])
    )
    before = await committer.submit(peers.last_seen)
    monkeypatch.setattr(peers, "MAX_REMEMBERED_VISITORS", 0)
    await committer.submit(peers.forget_old_visitors)
    assert await committer.submit(peers.known) == []
    assert before.pop(stranger) == 1 and len(before) == 3
    assert await committer.submit(peers.last_seen) == before
    assert {member.state for member in await services_of(relay).members.everyone()} == {"heard"}


async def test_the_last_arrival_outlasts_the_entries(nodes):
    hq, relay, (device,) = await start_fleet(nodes, 1)
    await write(device, 1)
    await via(relay, device, hq)
    await set_back(hq, device, hours=5)
    await write(device, 1)
    await via(relay, device, hq)
    services = services_of(hq)
    await services.trimmer.commit(lambda db: deletion.trim(db, {f"{device.id}/{LOG}": 3}))
    assert await extent(hq, device) == (3, 2)
    assert (await services.members.one(device.id)).state == "heard"


async def test_an_idle_members_presence_is_saved_now_and_then(nodes, monkeypatch):
    monkeypatch.setattr(clocks, "SAVE_SECONDS", 0.01)
    _, relay, (device,) = await start_fleet(nodes, 1)
    await device.connect(relay.address)
    await relay.caught_up(device.id)
    services = services_of(relay)
    await eventually(lambda: not services.ebt.links[device.id].unsaved)
    await set_back(relay, device, hours=5)

    async def is_recent():
        seen = await services.opened.store.read(peers.last_seen)
        return time.time() - seen[device.id] < 3600

    await eventually(is_recent)


async def test_a_node_without_members_lists_none(api):
    assert await rows(api, "id") == []


async def test_the_metrics_count_rooms_and_tunnels(nodes):
    room = await nodes.start("room", room=True)
    ann, bob = await attendant(nodes, room, "ann"), await attendant(nodes, room)
    await ann.connect(tunnel(room, bob))
    names = "rooms", "peers_tunnelled", "room_attendants", "room_tunnels"
    for node, expected in ((ann, [1, 1, 0, 0]), (room, [0, 0, 2, 1])):
        async with served(node) as api:
            figures = await metrics(api)
        assert [figures[f"ebt_node_{name}"] for name in names] == expected


async def test_the_guide_names_every_metric_and_the_alerts_only_series_that_exist(nodes):
    _, relay, (device,) = await start_fleet(nodes, 1)
    await via(relay, device)
    await parted(relay, device)
    await set_back(relay, device, hours=2)
    async with served(relay) as api:
        series = set(await metrics(api))
    used = re.findall(r'(ebt_node_\w+)(?:\{state[=!]~?"([\w|]+)"\})?', ALERTS.read_text())
    assert len(used) > 5
    table = GUIDE.read_text().partition("| metrics |")[2].splitlines()[2:]
    documented = re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in table))
    ours = {one.split()[0] for one in series if one.startswith("ebt_node_")}
    assert {f"ebt_node_{name}" for name in documented} == ours
    for name, states in used:
        assert name in ours
        assert {f"{name} {state}" for state in filter(None, states.split("|"))} <= series


@pytest.mark.slow
def test_the_status_command_counts_the_silent(homes):
    hq, device = homes("hq"), homes("device")
    hq.run("follow", device.id)
    (hq.path / "config.toml").write_text('members_of = "me"\nsilent_minutes = 0')
    device.run("sync", hq.serve().address)
    commands.eventually(lambda: re.search(r"silent +1\n", hq.run("status").stdout))
