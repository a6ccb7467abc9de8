"""What the demo's peers do. Each claim is checked against what they hold before it is shown."""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ebt_node.cli.demo.peer import Peer
from ebt_node.cli.demo.screen import Screen
from ebt_node.errors import EbtError, PrivateLogError
from ebt_node.storage.keys import ids

BACKLOG_POSTS = 3000
MISSED_POSTS = 500
READINGS = 10_000
PATIENCE_SECONDS = 60
POLL_SECONDS = 0.002


class Story:
    """Runs the demo's scenes in order, on four peers."""

    def __init__(self, folder: Path, screen: Screen, stack: ExitStack) -> None:
        self._screen = screen
        self._stack = stack
        caps = ids.to_base64(os.urandom(32))
        self._peers = [Peer(folder, name, caps) for name in ("Alice", "Relay", "Bob", "Carol")]
        self.alice, self.relay, self.bob, self.carol = self._peers

    def tell(self) -> None:
        self._screen.opening()
        scenes = {
            "Four peers start, each a process with its own key and store": self._start,
            "A feed replicates through the relay": self._replicate,
            "The relay carries a private log that it cannot read": self._append,
            "Alice blocks Carol, and the relay honours it": self._block,
            "Bob crashes, restarts and catches up": self._heal,
        }
        for title, scene in scenes.items():
            with self._screen.scene(title):
                scene()
        self._screen.holdings(
            ("Alice's feed", "Alice's log “sensor”"),
            {p.name: (p.head(self.alice), p.head(self.alice, "sensor")) for p in self._peers},
            [p.name for p in self._peers if not all(log.readable for log in p.node.logs())],
        )

    def _start(self) -> None:
        for peer in self._peers:
            peer.start()
            self._stack.callback(peer.stop)
        for peer in self._peers:
            peer.wait_until_ready()
            about = {"type": "about", "about": peer.id, "name": peer.name}
            peer.node.publish(about)
            place = peer.address.removeprefix("net:").partition("~")[0]
            self._screen.peer(peer.name, f"{peer.id[:13]}…  {place}  process {peer.process.pid}")
        for peer in (self.alice, self.bob, self.carol):
            self.relay.node.follow(peer.id)
            peer.node.connect(self.relay.address)
        alone = (
            peer.links().keys() == {self.relay.id} for peer in self._peers if peer != self.relay
        )
        self._check(all(alone), "Alice, Bob and Carol are connected to the relay alone")

    def _replicate(self) -> None:
        alice, bob, carol = self.alice, self.bob, self.carol
        head = alice.post(*(f"Note number {number}" for number in range(1, BACKLOG_POSTS + 1)))
        self._screen.action(f"Alice signs {BACKLOG_POSTS:,} posts. Bob and Carol follow her.")
        for peer in (bob, carol):
            peer.node.follow(alice.id)
        self._wait(lambda: bob.head(alice) == carol.head(alice) == head, "Alice's feed")
        self._check(
            alice.message_ids(alice) == bob.message_ids(alice) == carol.message_ids(alice),
            f"Both hold her {head:,} messages, with the same ids as hers",
        )
        self._screen.action(f"Alice posts “{(text := 'Hello, everyone!')}”")
        started, head = time.monotonic(), alice.post(text)
        self._wait(lambda: bob.head(alice) == carol.head(alice) == head, "the live post")
        took = time.monotonic() - started
        self._check(
            all(peer.last_text(alice) == text for peer in (bob, carol)),
            f"Both have it on disk {took * 1000:.0f} ms later",
        )

    def _append(self) -> None:
        alice, relay, bob, carol = self._peers
        readings = [{"celsius": 18 + number % 70 / 10} for number in range(READINGS)]
        alice.node.share("sensor", bob.id)
        alice.node.append("sensor", *readings)
        self._screen.action(f"Alice appends {READINGS:,} readings, and shares them with Bob alone.")
        for peer in (relay, bob):
            peer.node.request(alice.id, log="sensor")
        self._wait(lambda: bob.head(alice, "sensor") == READINGS, "the log")
        self._level(bob)  # His key comes in Alice's feed.
        self._check(relay.head(alice, "sensor") == READINGS, "The relay and Bob fetch them all")
        shown, refusal = bob.last_entry(alice, "sensor"), relay.last_entry(alice, "sensor")
        self._check(shown == readings[-1], f"Bob reads the last one: {json.dumps(shown)}")
        cause = str(refusal).partition(";")[0]
        self._check(isinstance(refusal, PrivateLogError), f"The relay cannot: “{cause}”")
        self._level(carol)
        self._check(carol.head(alice, "sensor") == 0, "Carol did not ask, and has none")

    def _block(self) -> None:
        alice, bob, carol = self.alice, self.bob, self.carol
        before = alice.head(alice)
        self._wait(lambda: carol.head(alice) == before, "Alice's feed")
        alice.node.block(carol.id)
        head = alice.post(text := "Not for Carol")
        self._screen.action(f"Alice blocks Carol, then posts “{text}”")
        self._wait(lambda: bob.head(alice) == head, "the post after the block")
        self._check(bob.last_text(alice) == text, "Bob gets the post")
        self._level(carol)
        self._check(
            carol.head(alice) == before and self.relay.head(alice) == head,
            f"Carol syncs with the relay, which holds {head:,}, and stays at {before:,}",
        )

    def _heal(self) -> None:
        alice, bob = self.alice, self.bob
        bob.kill()
        head = alice.post(*(f"While Bob was out, {n}" for n in range(1, MISSED_POSTS + 1)))
        self._screen.action(f"Bob's process is killed. Alice signs {MISSED_POSTS} more posts.")
        bob.start()
        bob.wait_until_ready()
        self._screen.action(f"Bob starts again as process {bob.process.pid}, and redials.")
        self._wait(lambda: bob.head(alice) == head, "what Bob missed")
        self._check(bob.message_ids(alice) == alice.message_ids(alice), "He has her whole feed")
        self._level(bob)
        received = bob.links()[self.relay.id].received
        self._check(received == MISSED_POSTS, f"He fetched the {received} that he missed, no more")

    def _level(self, peer: Peer) -> None:
        """After this, what the peer lacks is not merely late."""
        peer.node.sync(self.relay.address)

    def _check(self, holds: bool, claim: str) -> None:
        if not holds:
            raise EbtError(f"the demo found this untrue: {claim}; please report it as a bug")
        self._screen.proven(claim)

    def _wait(self, ready: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not ready():
            if time.monotonic() > deadline:
                raise EbtError(f"{what} did not arrive in {PATIENCE_SECONDS} s; please report it")
            time.sleep(POLL_SECONDS)
