import io
from urllib.parse import quote

import pytest

from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW, UNFOLLOW
from ebt_node.web.overview import follows
from tests.support.nodes import holds, post
from tests.support.receipts import LOG, write
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.signed import ANN, signed_anyway
from tests.support.twins import archive_of


async def named(nodes, name, posts=0):
    node = await nodes.start()
    about = {"type": "about", "about": node.id, "name": name}
    await node.publish_many([about, *map(post, range(posts))])
    return node


async def test_feeds_are_searched_sorted_and_paged(api, nodes):
    zed, eve = await named(nodes, "Zed", 5), await named(nodes, "Éve Straße", 2)
    await api.node.follow(zed.id)
    await api.node.request(ANN.id)
    for node in (zed, eve):
        await api.node.import_archive(await archive_of(node, "me"))

    async def listed(**query):
        return [row["feed"] for row in (await api.get("/api/feeds", **query))["feeds"]]

    assert await listed() == [api.node.id, zed.id, eve.id, ANN.id]
    assert await listed(sort="sequence") == [zed.id, eve.id, api.node.id, ANN.id]
    assert await listed(sort="bytes", reverse="true", offset=2, limit=1) == [eve.id]
    assert await listed(sort="name", limit=2) == [zed.id, eve.id]
    assert await listed(search=" éVE STRASSE") == [eve.id]
    assert await listed(search=zed.id[5:25]) == [zed.id]
    assert await listed(search="%") == await listed(offset=4) == []
    found = await api.get("/api/feeds", search="éve")
    (row,) = found["feeds"]
    assert (found["total"], found["matching"]) == (4, 1)
    assert (row["sequence"], row["hops"], row["wanted"]) == (3, None, False)
    assert row["received"] and 0 < row["bytes"] < found["bytes"]
    assert await api.get("/api/names", feed=eve.id) == {eve.id: "Éve Straße"}


async def test_a_search_takes_what_the_page_shows_and_what_people_paste(api, nodes):
    zed = await named(nodes, "Zed")
    await zed.append("sensor", 1)
    await api.node.import_archive(await archive_of(zed))
    log, key = f"{zed.id}/sensor", quote(zed.id[1:45], safe="")
    for search, expected in (
        ("zed/sens", [log]),
        (f"{zed.id[:9]}…/sensor", [log]),
        (f"{zed.id[:9]}…", [zed.id, log]),
        (f"“{log}”", [log]),
        (f' "{zed.id}"', [zed.id, log]),
        (f"ssb:feed/classic/{key}", [zed.id, log]),
    ):
        found = await api.get("/api/feeds", search=search)
        assert [row["feed"] for row in found["feeds"]] == expected, search
    unheld = await api.get("/api/feeds", search=f"'{ANN.id}'")
    assert (unheld["feeds"], unheld["named"]) == ([], ANN.id)


async def test_a_log_with_a_window_counts_what_is_held(api, nodes):
    bob = await nodes.start()
    await write(bob, 12, public=True)
    await api.node.request(bob.id, log=LOG, keep=3)
    await api.node.sync(bob.address)
    (row,) = (await api.get("/api/feeds", search=f"/{LOG}"))["feeds"]
    assert (row["sequence"], row["messages"], row["lag"]) == (12, 3, 0)


async def test_a_logs_view_has_its_latest_values_its_readers_and_its_receipts(api):
    await api.node.share(LOG, ANN.id)
    await api.node.retain(LOG, until_held_by=[ANN.id])
    await api.node.append(LOG, *range(20))
    await api.node.append(LOG, b"hi", "x" * 100_000)
    view = await api.get("/api/log", log=LOG)
    assert [value["sequence"] for value in view["values"]] == list(range(22, 12, -1))
    long, raw, number = (value["text"] for value in view["values"][:3])
    assert (long, raw, number) == (f'"{"x" * 278}…', '{"$bytes":"aGk="}', "19")
    assert (view["private"], view["readers"], view["reader_count"]) == (True, [ANN.id], 1)
    assert view["receipts"] == [{"reader": ANN.id, "signed_to": 0, "waiting": 22}]
    assert view["rule"]["until_held_by"] == [ANN.id]
    assert (await api.get("/api/log", feed=ANN.id, log="unknown"))["values"] == []


async def test_lag_is_what_a_peer_offers_and_has_not_sent(api, nodes):
    await api.node.follow(ANN.id)
    async with scripted_ebt_peer({ANN.id: 7}, dialled_by=api.node):
        found = await api.get("/api/feeds", sort="lag")
    assert [(row["feed"], row["lag"]) for row in found["feeds"]] == [(ANN.id, 7), (api.node.id, 0)]
    assert found["behind"] == 1


async def test_a_feed_has_one_eager_link_in_and_the_others_are_lazy(api, nodes):
    bob, cat = await named(nodes, "Bob"), await named(nodes, "Cat")
    for node in (api.node, cat):
        await node.request(bob.id)
        await node.connect(bob.address)
        await holds(node, bob.id, 1)
    await api.node.connect(cat.address)
    for peer in (bob, cat):
        await api.node.caught_up(peer.id)
    links = {link.pop("peer"): link for link in await api.get("/api/links", feed=bob.id)}
    assert (links[bob.id]["eager_in"], links[bob.id]["lazy"]) == (1, 0)
    assert links[cat.id] == {"eager_in": 0, "eager_out": 0, "lazy": 1}
    assert {link.pop("peer"): link for link in await api.get("/api/links")} == links
    assert (await api.get("/api/traffic"))["received"] == 1


async def test_recent_messages_are_brief_and_newest_first(api):
    await api.node.append("sensor", 1, 2, 3)
    await api.node.block(ANN.id)
    await api.node.import_archive(io.BytesIO(signed_anyway(content=post("\ud800" + "x" * 999))))
    await api.node.publish({"type": "post", "text": {"not": "text"}})
    await api.node.publish_private(post("secret"), [ANN.id])
    private, odd, long, block, entries = await api.get("/api/recent", limit=5)
    assert (private["type"], private["text"], odd["text"]) == (None, None, None)
    assert long["text"] == "\ud800" + "x" * 279
    assert (block["text"], block["contact"]) == ("blocks", ANN.id)
    assert (entries["feed"], entries["entries"]) == (f"{api.node.id}/sensor", 3)


def test_the_graph_does_not_pass_through_a_block_or_an_unfollow():
    edges = {
        "me": {"a": FOLLOW, "b": BLOCK, "c": UNFOLLOW},
        "a": {"me": FOLLOW, "d": FOLLOW},
        "b": {"e": FOLLOW},
    }
    assert follows.around(edges, "me", 30) == follows.Graph(
        ["me", "a", "b", "d"], [None, 0, 0, 1], [[0, 1], [1, 0], [1, 3]], [[0, 2]], partial=False
    )


def test_a_large_graph_is_cut_down_evenly():
    edges = {"me": {f"{n}": FOLLOW for n in range(100)}}
    edges |= {f"{n}": {f"{n}.{m}": FOLLOW for m in range(100)} for n in range(100)}
    graph = follows.around(edges, "me", 30)
    assert graph.partial and len(graph.feeds) == 30
    assert set(graph.parents) == {None, *range(11)}


@pytest.mark.parametrize("query", ["feeds?sort=id", "feeds?limit=1001", "graph?limit=301"])
async def test_limits_are_refused(api, query):
    assert (await api.get(f"/api/{query}", 400))["error"]["code"] == "invalid_input"


@pytest.mark.parametrize("name", ["__init__.py", "..%2Faccess.py", "nothing.js"])
async def test_only_the_dashboards_own_files_are_served(api, name):
    assert (await api.get(f"/dashboard/{name}", 404))["error"]["code"] == "not_found"
