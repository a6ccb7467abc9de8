"""The public facade, used as an app would use it."""

import asyncio
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from ebt_node import Replicator
from ebt_node.errors import InvalidInputError, NetworkError, ProtocolError


class App:
    def __init__(self, name, *follows, feeds=None, **options):
        self.name = name
        self.feeds = defaultdict(list, feeds or {})
        self.sent = []
        self.writable = asyncio.Event()
        self.writable.set()
        self.writing = asyncio.Event()
        clock = {feed: len(messages) for feed, messages in self.feeds.items()}
        self.ebt = Replicator(name, read=self.read, append=self.append, clock=clock, **options)
        for feed in follows:
            self.ebt.follow(feed)

    async def read(self, feed, first, count):
        return self.feeds[feed][first - 1 : first - 1 + count]

    async def append(self, feed, first, messages):
        assert first == len(self.feeds[feed]) + 1
        self.writing.set()
        await self.writable.wait()
        if "forged" in messages:
            raise ValueError("bad signature")
        if "huge" in messages:
            raise OSError("disk full")
        self.feeds[feed] += messages

    def publish(self, *messages):
        self.feeds[self.name] += messages
        self.ebt.stored(self.name, len(self.feeds[self.name]))

    def talk(self, peer, incoming, outgoing, dialled):
        async def frames():
            while (text := await incoming.get()) is not None:
                yield json.loads(text)

        async def send(frame):
            self.sent.append(frame)
            outgoing.put_nowait(json.dumps(frame))

        task = asyncio.create_task(self.ebt.replicate(peer, frames(), send, dialled=dialled))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        return task


def connect(dialler, answerer):
    there, back = asyncio.Queue(), asyncio.Queue()
    return (
        dialler.talk(answerer.name, back, there, True),
        answerer.talk(dialler.name, there, back, False),
    )


async def sync(dialler, answerer):
    tasks = connect(dialler, answerer)
    await dialler.ebt.caught_up(answerer.name)
    tasks[0].cancel()
    await asyncio.wait(tasks)


def claimant(app, name, *frames):
    """A peer that sends these frames, and then nothing."""
    incoming = asyncio.Queue()
    for frame in frames:
        incoming.put_nowait(json.dumps(frame))
    return app.talk(name, incoming, asyncio.Queue(), False)


@pytest.mark.slow
def test_the_example_runs():
    example = Path(__file__).parents[2] / "examples" / "replicator.py"
    done = subprocess.run([sys.executable, "-Xdev", example], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "carol has ['Is anyone there?']",
        "alice has ['Yes, by way of Bob.']",
        "Progress(start=1, current=2, total=2)",
    ]


async def test_feeds_cross_both_ways_and_stay_live():
    ann, bob = App("ann", "bob"), App("bob", "ann")
    ann.publish(*({"n": n} for n in range(250)))
    bob.publish("hello")
    connect(ann, bob)
    await bob.ebt.caught_up("ann")
    assert bob.feeds == ann.feeds
    assert [len(frame["messages"]) for frame in ann.sent if "feed" in frame] == [100, 100, 50]
    ann.publish("live")
    await asyncio.gather(ann.ebt.caught_up("bob"), ann.ebt.caught_up("bob"))
    assert bob.feeds["ann"][-1] == "live"
    assert bob.ebt.progress()[1:] == (252, 252)


async def test_state_is_plain_json():
    ann, bob = App("ann", "bob", "dan"), App("bob", "ann")
    ann.publish("a")
    ann.ebt.block("eve", by="bob")
    connect(ann, bob)
    await ann.ebt.caught_up("bob")
    assert json.loads(json.dumps(ann.ebt.state())) == {
        "id": "ann",
        "clock": {"ann": 1},
        "follows": ["ann", "bob", "dan"],
        "blocks": {"bob": ["eve"]},
        "peers": {
            "bob": {
                "clock": {"ann": 1, "bob": 0, "dan": -1},
                "receiving": ["bob"],
                "sending": ["ann"],
                "refused": [],
            }
        },
    }


async def test_follow_and_unfollow_act_on_an_open_connection():
    ann, bob = App("ann"), App("bob")
    connect(ann, bob)
    for change, message in ((bob.ebt.follow, 1), (bob.ebt.unfollow, 2)):
        change("ann")
        await bob.ebt.caught_up("ann")
        ann.publish(message)
        await ann.ebt.caught_up("bob")
        assert bob.feeds["ann"] == [1]


async def test_a_relay_honours_an_authors_block_until_it_is_lifted():
    bob, eve = App("bob", feeds={"ann": [1, 2]}), App("eve", "ann")
    bob.ebt.block("eve", by="ann")
    connect(eve, bob)
    await eve.ebt.caught_up("bob")
    assert eve.feeds["ann"] == []
    bob.ebt.unblock("eve", by="ann")
    await bob.ebt.caught_up("eve")
    assert eve.feeds["ann"] == [1, 2]


async def test_our_own_block_ends_the_connection_and_refuses_the_next():
    ann, eve = App("ann"), App("eve", "ann")
    tasks = connect(eve, ann)
    await eve.ebt.caught_up("ann")
    ann.ebt.block("eve")
    ann.publish("secret")
    ann.sent.clear()
    await asyncio.gather(*tasks)
    connect(eve, ann)
    with pytest.raises(NetworkError, match="ended before it was level"):
        await eve.ebt.caught_up("ann")
    assert ann.sent == []


async def test_stored_peer_clocks_skip_requests_after_a_restart_and_heal_a_rollback():
    feeds = {f"feed {n}": [n, n] for n in range(200)}
    anns, bobs = {}, {}
    ann = App("ann", feeds=feeds, peer_clocks=anns)
    await sync(App("bob", *feeds, peer_clocks=bobs), ann)

    bob = App("bob", *feeds, feeds=feeds, peer_clocks=json.loads(json.dumps(bobs)))
    await sync(bob, ann)
    assert len(json.dumps(bob.sent)) < 200

    bob = App("bob", *feeds, feeds=feeds | {"feed 7": [7]}, peer_clocks=bobs)
    bobs["ann"]["feed 7"] = 1
    await sync(bob, ann)
    assert bob.feeds["feed 7"] == [7, 7]


async def test_a_refused_feed_comes_from_another_peer():
    bob = App("bob", "ann")
    connect(bob, App("eve", feeds={"ann": [1, "forged"]}))
    await bob.ebt.caught_up("eve")
    assert bob.ebt.state()["peers"]["eve"]["refused"] == ["ann"]
    await sync(bob, App("cat", feeds={"ann": [1, 2]}))
    assert bob.feeds["ann"] == [1, 2]


async def test_a_source_that_stalls_gives_way_after_the_timeout():
    bob = App("bob", "ann", timeout=0.01)
    claimant(bob, "eve", {"notes": {"ann": [1000, False]}})
    await sync(bob, App("cat", feeds={"ann": [1, 2]}))
    assert bob.feeds["ann"] == [1, 2]
    assert {"notes": {"ann": [0, False]}} in bob.sent


async def test_a_feed_that_cannot_be_read_is_declined():
    ann, bob = App("ann", feeds={"cat": [1], "dan": [1]}), App("bob", "cat", "dan")
    del ann.feeds["cat"]
    await sync(bob, ann)
    assert bob.feeds == {"dan": [1]}


async def test_a_failing_store_ends_the_connection_with_its_own_error():
    ann, bob = App("ann", feeds={"ann": ["huge"]}), App("bob", "ann")
    with pytest.raises(OSError, match="disk full"):
        await connect(bob, ann)[0]
    await sync(bob, App("cat", feeds={"ann": ["small"]}))
    assert bob.feeds["ann"] == ["small"]


async def test_cancelling_lets_a_write_finish():
    ann, bob = App("ann", feeds={"ann": [1, 2]}), App("bob", "ann")
    bob.writable.clear()
    tasks = connect(bob, ann)
    await bob.writing.wait()
    tasks[0].cancel()
    while bob.ebt.state()["peers"]:
        await asyncio.sleep(0)
    bob.writable.set()
    await asyncio.wait(tasks)
    assert bob.ebt.state()["clock"] == {"ann": 2} == {"ann": len(bob.feeds["ann"])}


async def test_a_second_connection_takes_over_from_the_first():
    ann, bob = App("ann"), App("bob", "ann")
    first = connect(ann, bob)
    await ann.ebt.caught_up("bob")
    connect(bob, ann)
    await asyncio.gather(*first)
    ann.publish(1)
    await ann.ebt.caught_up("bob")
    assert bob.feeds["ann"] == [1]


async def test_a_frame_that_was_not_parsed_is_named():
    with pytest.raises(ProtocolError, match="pass each one on as a dict"):
        await claimant(App("bob"), "eve", '{"notes": {}}')


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: App(""),
        lambda: App("ann", timeout=0),
        lambda: App("ann").ebt.follow(b"bob"),
        lambda: App("ann").ebt.follow("b" * 1025),
        lambda: App("ann").ebt.block("bob", by="\ud800"),
        lambda: App("ann").ebt.stored("ann", -1),
        lambda: App("ann").ebt.stored("ann", 1.0),
        lambda: asyncio.run(App("ann").ebt.replicate("ann", None, None, dialled=True)),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(InvalidInputError):
        misuse()
