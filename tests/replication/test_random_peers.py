"""Seeded checks of what must hold whatever a peer says, and whenever a sync is said to be over."""

import contextlib
from random import Random

import pytest

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import Digest, Level, Note, Notes, Probe, Run
from ebt_node.replication import leaves
from ebt_node.replication.core import Ebt
from ebt_node.replication.settings import Settings
from ebt_node.sim.replica import author_of
from ebt_node.storage.formats.records import Head
from tests.support.ebt_net import Net

PEERS = ("bob", "cat", "eve")
FEEDS = ("ann", "bob", "bob/log", "dan")


def any_frame(random):
    def number():
        return random.choice((0, 1, 2, 3, 5, 10**9))

    def note():
        mode = random.choice((True, False, None))
        return random.choice((None, Note(number(), mode, b"", number(), number())))

    first, feeds = number() + 1, random.sample(FEEDS, random.randint(0, 3))
    notes = Notes({feed: note() for feed in feeds}, random.random() < 0.2, random.random() < 0.3)
    run = Run(random.choice(FEEDS), first, first + number(), [b""])
    frames = (notes, run, Digest(number(), (number(),)), Probe(number()), Level(number()))
    return random.choices(frames, (20, 10, 1, 1, 1))[0]


def serve(ebt):
    for link in map(ebt.links.get, ebt.take_woken()):
        ebt.take_frames(link)
        for read in ebt.take_reads(link, 8):
            head = ebt.holdings.head(read.feed)
            assert head.first <= read.start <= read.end == head.sequence
            assert not ebt.holdings.blocks(author_of(read.feed), link.peer)
            assert ebt.sending(link, Run(read.feed, read.start, read.start, [b""]))


@pytest.mark.slow
def test_any_frames_in_any_order_raise_only_our_error_and_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(leaves, "MAX_LISTED_FEEDS", len(FEEDS) - 1)
    for seed in range(150):
        random, ebt = Random(seed), Ebt("ann", {"dan": Head(3)}, Settings(), author_of)
        accepted = []
        for step in range(150):
            now, peer, feed = step / 4, random.choice(PEERS), random.choice(FEEDS)
            link, coin, die = ebt.links.get(peer), random.random() < 0.5, random.randrange(20)
            if link is None or die == 0:
                clock = {feed: random.choice((-1, 0, 3, 7)) for feed in random.sample(FEEDS, 2)}
                native, is_leaf = random.random() < 0.7, not coin and random.random() < 0.5
                ebt.connect(peer, clock, now, dialled=coin, native=native, is_leaf=is_leaf)
            elif die in (1, 2):
                ebt.want(feed, now, keep=2 * (coin and "/" in feed))
            elif die == 3:
                ebt.unwant(feed, now)
            elif die == 4:
                ebt.block(author_of(feed), peer, coin, now)
            elif die == 5:
                ebt.stored(feed, Head(random.randrange(6)), now)
            elif die in (6, 7) and accepted:
                sender, run = accepted.pop(0)
                if coin:
                    ebt.stored(run.feed, Head(run.last), now)
                ebt.settled(sender, run, now)
            elif isinstance(frame := any_frame(random), Run):
                accepted += [(peer, frame)] * ebt.on_run(link, frame, now)
            else:
                with contextlib.suppress(ProtocolError):
                    ebt.on_control(link, frame, now)
            ebt.on_timer(now)
            serve(ebt)
            start, current, total = ebt.fetching.progress()
            assert start <= current <= total, f"seed {seed}"
        for peer in PEERS:
            ebt.disconnect(peer, now)
        sources = ebt.fetching.sources
        assert sources.is_idle() and not sources.feeds_in_use(), f"seed {seed}"
        assert not any(ebt.outbox.receivers(feed) or ebt.audience.of(feed) for feed in FEEDS)
        assert (ebt.next_deadline(), ebt.take_woken()) == (None, [])


def until_level(net, node, link):
    while True:
        net.run_until(lambda: node.ebt.is_level(link))
        if link.level_at == link.asked:
            return
        node.ebt.forget_answer(link)
        node.ebt.probe(link)
        node.react()
        net.run_until(lambda: link.level_at is not None)


def test_a_sync_ends_only_when_both_hold_the_same_whatever_either_has_lost():
    feeds = [f"f{n}" for n in range(6)]
    for seed in range(60):
        net, random = Net(seed, notes_per_frame=2), Random(seed)
        ann, bob = net.node("ann", *feeds), net.node("bob", *feeds)
        for _ in range(4):
            for node in (ann, bob):
                node.write_seconds = random.choice((0.001, 1))
                feed, sequence = random.choice(feeds), random.randint(1, 40)
                node.hold(feed, sequence)
                if random.random() < 0.5:  # As in a backup: it believes that they agree.
                    node.disk.clocks.setdefault("bob" if node is ann else "ann", {})[feed] = (
                        sequence
                    )
            net.leaves = {"ann", "bob"} if seed % 2 else set()
            net.connect(*random.sample((ann, bob), 2))
            until_level(net, ann, ann.ebt.links["bob"])
            assert ann.disk.heads == bob.disk.heads, f"seed {seed}"
            net.hang_up(ann, bob)
            net.settle()
