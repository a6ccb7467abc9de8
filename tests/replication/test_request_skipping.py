"""A reconnect names only what changed, and digests catch what a remembered clock gets wrong."""

from hashlib import blake2b
from zlib import crc32

import pytest

from ebt_node.netproto.ebt.frames import Digest
from ebt_node.netproto.ebt.native import NativeCodec
from ebt_node.replication.skipping import SkipCheck
from ebt_node.sim.replica import Disk
from ebt_node.storage.formats.records import Head
from tests.support.ebt_net import Net, held

FEEDS = {f"f{n}": 3 for n in range(1000)}


@pytest.fixture
def net():
    return Net()


def synced(net, feeds, **options):
    ann, bob = net.node("ann", **feeds), net.node("bob", *feeds, **options)
    net.sync(bob, ann)
    net.begin()
    net.counts.clear()
    return ann, bob


def test_the_first_reconnect_after_a_sync_names_nothing(net):
    ann, bob = synced(net, FEEDS)
    net.connect(bob, ann)
    net.expect("""
        ann > bob: NOTES none
        bob > ann: NOTES none
        bob > ann: DIGEST of 1000 in 1
        ann > bob: DIGEST of 1000 in 1
    """)


def test_whoever_has_changed_names_the_feed(net):
    ann, bob = synced(net, FEEDS)
    ann.hold("f1", 4)
    bob.hold("f2", 4)
    net.connect(bob, ann)
    net.expect("""
        ann > bob: NOTES f1 4 lazy
        bob > ann: NOTES f1 3 eager, f2 4 lazy
        bob > ann: DIGEST of 998 in 1
        ann > bob: DIGEST of 998 in 1
        ann > bob: NOTES f2 3 eager
        ann > bob: MESSAGES f1 4
        bob > ann: MESSAGES f2 4
        bob > ann: NOTES f1 4
        ann > bob: NOTES f2 4
    """)


def test_a_feed_that_was_skipped_wakes_when_it_grows(net):
    ann, bob = synced(net, {"dan": 3})
    net.connect(bob, ann)
    net.begin()
    ann.hold("dan", 4)
    net.expect("""
        ann > bob: NOTES dan 4 lazy
        bob > ann: NOTES dan 3 eager
        ann > bob: MESSAGES dan 4
        bob > ann: NOTES dan 4
    """)


def test_a_classic_link_needs_one_more_connection_and_never_skips_the_peers_own_feeds(net):
    ann, bob = synced(net, {"ann": 3, "dan": 3}, classic=True)
    net.sync(bob, ann)
    net.sync(bob, ann)
    net.expect("""
        ann > bob: NOTES ann 3 lazy, dan 3 lazy
        bob > ann: NOTES ann 3 eager, dan 3 lazy
        ann > bob: NOTES ann 3 lazy
        bob > ann: NOTES ann 3 eager
    """)


def test_a_whole_clock_heals_a_classic_peer_that_was_rolled_back(net):
    ann, bob = synced(net, {"dan": 3}, classic=True)
    backup = net.backup(bob)
    ann.hold("dan", 5)
    for _ in range(2):
        net.sync(bob, ann)
    bob = net.restart("bob", backup)
    net.sync(bob, ann)
    assert held(bob, "dan") == 3
    net.classic_skips_nothing = True
    net.sync(bob, ann)
    assert held(bob, "dan") == 5


@pytest.mark.parametrize("dials", [True, False])
def test_a_rollback_of_one_feed_costs_one_bucket_of_notes(net, dials):
    ann, bob = synced(net, FEEDS)
    backup = net.backup(bob)
    ann.hold("f7", 5)
    net.sync(bob, ann)
    bob = net.restart("bob", backup)
    net.counts.clear()
    net.sync(*((bob, ann) if dials else (ann, bob)))
    assert held(bob, "f7") == 5
    assert net.counts["digests"] == 4 and net.counts["notes"] < 100


@pytest.mark.parametrize("dials", [True, False])
def test_a_wiped_peer_regains_everything_in_one_sync(net, dials):
    ann, _ = synced(net, FEEDS)
    bob = net.restart("bob", Disk(wanted=dict.fromkeys(FEEDS, 0)))
    net.sync(*((bob, ann) if dials else (ann, bob)))
    assert bob.disk.heads == ann.disk.heads


def test_refusals_are_remembered_and_only_a_few_are_questioned_each_time(net):
    ann, bob = net.node("ann", **FEEDS), net.node("bob")
    net.sync(bob, ann)
    net.begin()
    questioned = set()
    for _ in range(5):
        net.counts.clear()
        net.sync(bob, ann)
        questioned |= set(net.said("ann > bob: NOTES"))
        assert net.counts["notes"] == 2 * net.settings.declines_rechecked
    assert len(questioned) == 5


def test_a_refusal_that_only_one_side_remembers_is_found_by_the_digest():
    net = Net(declines_rechecked=0)
    ann, bob = synced(net, {"dan": 3})
    ann.disk.clocks["bob"]["dan"] = -1
    ann.hold("dan", 4)
    net.sync(bob, ann)
    assert held(bob, "dan") == 4


def test_growth_is_announced_while_a_refusal_is_being_questioned(net):
    ann, bob = net.node("ann", dan=1), net.node("bob", dan=1)
    ann.disk.clocks["bob"] = {"dan": -1}
    net.connect(bob, ann)
    ann.hold("dan", 2)
    net.converge()
    assert held(bob, "dan") == 2


@pytest.mark.slow
def test_a_reconnect_with_ten_thousand_unchanged_feeds_is_under_100_bytes(net, monkeypatch):
    ann, bob = synced(net, {f"f{n}": 1 for n in range(10_000)})
    packets, codec = [], NativeCodec(bool)
    monkeypatch.setattr(net, "record", lambda *line: packets.extend(codec.encode(line[-1])))
    net.sync(bob, ann)
    assert 0 < sum(map(len, packets)) < 100


def test_a_digest_is_the_documented_sum():
    heads = {"one": Head(12, b"id of 12"), "two": Head(3, b"id of 3")}
    one, two = (
        int(blake2b(text, digest_size=8).hexdigest(), 16)
        for text in (b"one 12 id of 12", b"two 3 id of 3")
    )
    check = SkipCheck()
    for feed, head in heads.items():
        check.skip(feed, head)
    assert check.start() == Digest(2, (one ^ two,))
    buckets = [0] * 5
    buckets[crc32(b"one") % 5] ^= one
    buckets[crc32(b"two") % 5] ^= two
    assert check.compare(Digest(100, (0,))) == (Digest(2, tuple(buckets)), [])


@pytest.mark.parametrize("digests", [[(0, 0)], [(0,), (0,)], [(1,), (1,)]])
def test_a_digest_out_of_turn_ends_the_link(net, digests):
    ann = net.node("ann")
    eve = net.puppet("eve", ann, classic=False)
    for buckets in digests:
        eve.say(ann, Digest(0, buckets))
    net.settle()
    assert net.errors == ["ann drops eve: the peer sent a digest out of turn"]
