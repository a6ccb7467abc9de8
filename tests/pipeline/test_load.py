import asyncio

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ebt_node import HomeBusyError, PublishRefusedError, pipeline
from ebt_node.pipeline import store_reader, store_writer
from ebt_node.storage.feeds import publish_locks
from ebt_node.storage.files.home import Home, HomeLock
from ebt_node.storage.keys.identity import write_secret
from tests.pipeline.corpus import chain, on_node, posts, save, stored
from tests.support.nodes import Nodes
from tests.support.ssb_peer import SsbPeer

pytestmark = pytest.mark.spark


def held(home):
    return sorted(one.body for one in stored(home))


@pytest.fixture(scope="module")
def loaded(spark, planted, tmp_path_factory):
    home = tmp_path_factory.mktemp("loaded") / "home"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store_writer, "RUN_BYTES", 1000)
        patch.setattr(store_writer, "COMMIT_BYTES", 3000)
        return home, pipeline.load(spark, planted.lake, home)


def test_a_new_home_gets_each_feed_up_to_its_first_gap_or_split(planted, loaded):
    home, done = loaded
    entries = sum(record.last - record.first + 1 for record in planted.loadable)
    assert (done.counts, done.refused) == ({"feeds": 8, "messages": entries}, {})
    assert held(home) == sorted(record.body for record in planted.loadable)
    assert on_node(home, lambda node: node.status()).messages == entries


@pytest.mark.interop
async def test_a_loaded_node_serves_the_javascript_peer(planted, loaded, tmp_path):
    nodes, ann = Nodes(loaded[0].parent), planted.people[0].id
    try:
        node = await nodes.start("home")
        async with SsbPeer(tmp_path / "js") as js:
            await js.call("request", feed=ann)
            await js.call("connect", address=node.address)
            await js.call("wait", feed=ann, seq=len(planted.ann), timeout_ms=60_000)
            assert (await js.call("get", feed=ann, seq=7))["value"]["content"]["text"] == "Aé😀"
    finally:
        await nodes.stop_all()


async def test_a_slice_extends_a_home_and_holds_its_own_feed(spark, planted, tmp_path):
    ann, bob, *_ = planted.people
    home = tmp_path / "home"
    home.mkdir()
    write_secret(home / "secret", ann)

    async def prepare(node):
        await node.import_archive(save(tmp_path / "some", planted.ann[:4] + others))
        await node.append("mine", 1, force=True)

    # The home holds another history of Bob's feed. Forcing a write lifts the hold of a new home.
    others = chain(bob, posts(2))
    await asyncio.to_thread(on_node, home, prepare)
    before = set(held(home))
    # From within a running event loop, as in a notebook.
    done = pipeline.load(spark, planted.lake, home, ann.id, hops=1, trust_lake=True)

    # The forced write forked Ann's own feed at 5, so only her log and Dan's start are new.
    assert set(held(home)) - before == {r.body for r in planted.sensor + planted.dan[:5]}
    assert done.refused.keys() == {ann.id, bob.id}
    assert "another history" in done.refused[bob.id]
    with store_reader.opened(home / "store.sqlite") as db:
        assert planted.sensor[0].feed in publish_locks.load(db)
    with pytest.raises(PublishRefusedError):
        await asyncio.to_thread(on_node, home, lambda node: node.append("sensor", 1))


def test_a_lake_that_was_tampered_with_is_loaded_only_up_to_there(spark, planted, tmp_path):
    lake, bob = planted.copy_of_lake(tmp_path), planted.people[1].id
    for file in (lake / "messages").glob("*.parquet"):
        rows = pq.read_table(file)
        texts = [
            text.replace("post 2", "post X") if feed == bob else text
            for feed, text in zip(rows["feed"].to_pylist(), rows["text"].to_pylist(), strict=True)
        ]
        column = rows.schema.get_field_index("text")
        pq.write_table(rows.set_column(column, "text", pa.array(texts, pa.string())), file)
    done = pipeline.load(spark, lake, tmp_path / "home")
    assert list(done.refused) == [bob]
    assert "signature of message 6" in done.refused[bob]
    expected = {r.body for r in planted.loadable} - {r.body for r in planted.bob[5:]}
    assert set(held(tmp_path / "home")) == expected


def test_a_busy_home_is_refused_before_any_work(spark, planted, tmp_path, monkeypatch):
    monkeypatch.setattr(store_writer, "WAIT_SECONDS", 0)
    lock = HomeLock(Home(tmp_path))
    lock.acquire()
    with pytest.raises(HomeBusyError, match="held by process"):
        pipeline.load(spark, planted.lake, tmp_path)
    lock.release()
