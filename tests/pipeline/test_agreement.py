"""Spark and the node must agree. A Spark job is slow, so one job takes hundreds of random cases."""

import os
import random
from contextlib import closing
from itertools import combinations

import pytest

from ebt_node import pipeline
from ebt_node.pipeline import follow_graph
from ebt_node.pipeline.frames import small_frame
from ebt_node.pipeline.schemas import TABLES
from ebt_node.storage.db import database
from ebt_node.storage.feeds import forks, indexes
from ebt_node.storage.feeds.edges import load as load_edges
from ebt_node.storage.formats.logs import SEAL_WINDOW
from ebt_node.storage.formats.registry import format_of
from tests.pipeline.corpus import (
    bodies,
    chain,
    follow,
    log_chain,
    on_node,
    person,
    posts,
    save,
    stored,
    table,
)
from tests.support.graphs import settled_graph

pytestmark = pytest.mark.spark
SEED = int(os.environ.get("EBT_NODE_TEST_SEED", 0))
EDGES = [{"following": True}, {"following": False}, {"blocking": True}, {"flagged": []}]


def random_feed(rng, author, is_log):
    """With luck it is forked, broken, forged, and has records left out."""

    def history(after, tag):
        count = rng.randint(1, 6)
        if not is_log:
            said = [follow(person(rng.randrange(20)), **rng.choice(EDGES)) for _ in range(count)]
            return chain(author, rng.sample(said + posts(count, tag), count), after)
        bad = {at for at in range(count) if rng.random() < 0.4}
        return log_chain(author, "x", [[tag] * rng.randint(1, 3) for _ in range(count)], after, bad)

    records = history(None, 0)
    while rng.random() < 0.3:
        parent = rng.choice([None, *records])
        if parent and rng.random() < 0.3:
            parent = parent._replace(id=rng.randbytes(32))
        records += history(parent, len(records))
    forged = [r._replace(body=r.body.replace(b'"post"', b'"lies"')) for r in records]
    pairs = zip(records, forged, strict=True)
    return [pair[rng.random() < 0.1] for pair in pairs if rng.random() > 0.07]


def at_the_seal_window():
    """Logs whose first block is just within reach of the one good signature, and just beyond."""
    empty = len(log_chain(person(0), "w0", [[bytes(1 << 16)]])[0].body) - (1 << 16)
    half = SEAL_WINDOW // 2 - empty
    for extra in (0, 1):
        batches = [[bytes(half + extra)], [bytes(half)], [0]]
        yield log_chain(person(0), f"w{extra}", batches, badly_signed={0, 1})


def is_valid(run, records):
    """By the node's check: some run of the feed's records that starts here authenticates it."""
    if format_of(run[0].feed).check(run[0].feed, [record.body for record in run]).records:
        return True
    return any(
        is_valid([*run, child], records) for child in records if child.previous == run[-1].id
    )


def edges_of(home):
    with closing(database.open_reader(home / "store.sqlite")) as db:
        return load_edges(db)


def test_verdicts_forks_and_loaded_chains_are_the_nodes(spark, tmp_path):
    rng, folder = random.Random(SEED), tmp_path
    feeds = [random_feed(rng, person(n // 2), n % 2) for n in range(600)]
    feeds += at_the_seal_window()
    records = [record for feed in feeds for record in feed]
    archive = save(folder / "archive", rng.sample(records, len(records)))
    valid = [[record for record in feed if is_valid([record], feed)] for feed in feeds]
    assert [len(feed) for feed in valid[-2:]] == [3, 2]

    # Some come first, so that the forks and gaps of the rest are found beside what is held.
    early = [record for record in records if rng.random() < 0.5]
    pipeline.ingest(spark, folder / "lake", save(folder / "early", early))
    counts = pipeline.ingest(spark, folder / "lake", archive).counts
    assert bodies(folder / "lake") == sorted({record.body for feed in valid for record in feed})
    assert counts["rejected"] == len(records) - sum(map(len, valid))

    splits = {}
    for feed in valid:
        if found := [at for pair in combinations(feed, 2) if (at := forks.conflict(*pair))]:
            splits[feed[0].feed] = found
    assert len(splits) > 50
    found = {
        row["feed"]: (row["sequence"], row["exact"]) for row in table(folder / "lake", "forks")
    }
    assert found.keys() == splits.keys()
    for feed, (sequence, exact) in found.items():
        # Unless it is exact, the node's answer depends on which two records it meets.
        assert (sequence, exact) in splits[feed]
        assert not exact or sequence == min(splits[feed])[0]

    gaps = table(folder / "lake", "gaps")
    missing = {(row["feed"], at) for row in gaps for at in range(row["first"], row["last"] + 1)}
    held = {(r.feed, at) for feed in valid for r in feed for at in range(r.first, r.last + 1)}
    assert missing == {(feed, at) for feed, last in held for at in range(1, last)} - held

    assert pipeline.load(spark, folder / "lake", folder / "loaded").refused == {}
    on_node(folder / "imported", lambda node: node.import_archive(archive))
    loaded, imported = (
        {one.body for one in stored(folder / home) if one.feed not in splits}
        for home in ("loaded", "imported")
    )
    assert loaded == imported

    edges = {}
    for row in pipeline.graph(spark, folder / "lake", person(0).id, 0).edges.collect():
        state = getattr(indexes, row.state.upper())
        edges.setdefault(row.author, {})[row.contact] = state
    assert edges == edges_of(folder / "loaded")


@pytest.mark.parametrize("hops", [0, 1, 4])
def test_hop_distances_are_the_nodes(spark, hops):
    rng, feeds = random.Random(SEED), [f"@{number}" for number in range(200)]
    states = ["follow"] * 3 + ["block", "unfollow"]
    said = {
        author: {contact: rng.choice(states) for contact in rng.sample(feeds, rng.randrange(9))}
        for author in feeds
    }
    rows = [(author, *edge, 1) for author in said for edge in said[author].items()]
    found = follow_graph.hop_distances(
        small_frame(spark, rows, TABLES["edges"].schema), feeds, hops
    )
    edges = {
        author: {contact: getattr(indexes, state.upper()) for contact, state in own.items()}
        for author, own in said.items()
    }
    assert set(map(tuple, found.collect())) == {
        (root, feed, distance)
        for root in feeds
        for feed, distance in settled_graph(root, hops, edges).distances.items()
    }
