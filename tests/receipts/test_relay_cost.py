"""What a node does for one peer, receipt or log does not follow how many others it has."""

from ebt_node.node.logs import retention
from ebt_node.node.node import services_of
from ebt_node.node.replication import clocks
from ebt_node.node.runtime import now_ms
from ebt_node.storage.feeds import retention as rules
from ebt_node.storage.network import peers
from tests.support.counting import calls_to
from tests.support.nodes import eventually, holds, post
from tests.support.receipts import extent, start_device, start_holder, warnings, write


async def test_clocks_are_saved_a_few_entries_to_a_commit(nodes, monkeypatch):
    monkeypatch.setattr(clocks, "ENTRIES_A_COMMIT", 2)
    relay, *devices = await nodes.several(4)
    await relay.request(*(device.id for device in devices))
    for device in devices:
        await device.connect(relay.address)
        await relay.caught_up(device.id)
    services = services_of(relay)
    store, links = services.opened.store, services.ebt.links
    saver = clocks.PeerClocks(store, services.committer, services.ebt)
    saves = calls_to(monkeypatch, peers, "record")
    trims = calls_to(monkeypatch, peers, "forget_old_visitors")
    await saver.save_open_links()
    await saver.close()
    assert max(sum(len(update.clock) for update in updates) for _, updates in saves) <= 3
    assert len(trims) == 1
    for peer, link in links.items():
        assert (await store.read(peers.saved_clock, peer)).clock == dict(link.clock) != {}


async def test_the_clocks_of_many_peers_take_as_many_statements_as_one(nodes):
    def statements(db, count):
        run, clock = [], {f"feed {n}": 0 for n in range(count)}
        db.set_trace_callback(run.append)
        peers.record(db, [peers.PeerUpdate(str(n), clock, 1, 1, 1, {}) for n in range(count)])
        db.set_trace_callback(None)
        assert peers.saved_clock(db, str(count - 1)).clock == clock
        return len(run)

    store = services_of(await nodes.start()).opened.store
    assert await store.write(statements, 1) == await store.write(statements, 20)


async def test_a_relay_with_no_place_left_says_what_to_raise(nodes):
    relay = await nodes.start(settings={"limits": {"max_connections": 2}})
    for device in await nodes.several(2):
        assert "max_connections" not in await warnings(relay)
        await device.connect(relay.address)
    assert "raise limits.max_connections" in await warnings(relay)


async def test_an_authors_post_makes_its_reader_look_at_none_of_its_logs(nodes, monkeypatch):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    for log in "abc":
        await write(device, 1, log, public=True)
        await device.retain(log, until_held_by=hq.id)
    await device.connect(hq.address)
    await device.caught_up(hq.id)
    looks = calls_to(monkeypatch, services_of(hq).receipt_signer, "_is_owed")
    await holds(hq, device.id, (await device.publish(post())).sequence)
    assert looks == [(device.id,)]


async def test_only_the_rule_whose_entries_have_grown_old_is_run(nodes, monkeypatch):
    device = await start_device(nodes)
    for log, days in ("soon", 1), ("later", 5):
        await write(device, 1, log)
        await device.retain(log, days=days)
    monkeypatch.setattr(retention, "now_ms", lambda: now_ms() + 2 * rules.DAY_MS)
    runs = calls_to(monkeypatch, rules, "due")
    services_of(device).retention._on_alarm()

    async def is_empty():
        return await extent(device, log="soon") == (2, 1)

    await eventually(is_empty)
    assert {log for _, log, _ in runs} == {f"{device.id}/soon"}
