"""What the EBT state machine alone costs, with many feeds or many links: no disk, no socket.

Run it as `python -m benchmarks.replication_state`. A small node stands beside the large ones,
since no step that is taken for each message may cost more because there are more feeds.
"""

import argparse
import sys
import time
import tracemalloc

from ebt_node.netproto.ebt.frames import Digest, Note, Notes, Run
from ebt_node.replication.core import Ebt
from ebt_node.replication.settings import Settings
from ebt_node.storage import ids
from ebt_node.storage.records import Head

HELD = 1000
STEPS = 500
SHAPES = ((1, 1_000), (1, 100_000), (200, 1_000), (200, 10_000))


class Hub:
    """One node, whose peers hold all that it holds, and each ask it to push every feed."""

    def __init__(self, links, feeds):
        self.feeds = [sys.intern(f"@{n:043d}=.ed25519") for n in range(feeds)]
        self.peers = [f"peer {n}" for n in range(links)]
        self.ebt = Ebt("hub", dict.fromkeys(self.feeds, Head(HELD)), Settings(), ids.author_of)
        for feed in self.feeds:
            self.ebt.want(feed, 0)

    def serve(self):
        ebt = self.ebt
        for link in map(ebt.links.get, ebt.take_woken()):
            ebt.take_frames(link)
            for read in ebt.outbox.reads(link, 256):
                ebt.outbox.sending(link, Run(*read, [b""]))
        ebt.next_deadline()

    def connect(self):
        for peer in self.peers:
            link = self.ebt.connect(peer, {}, 0, dialled=False, native=True)
            # As from a codec, each note brings a number of its own.
            notes = {feed: Note(int(str(HELD)), True) for feed in self.feeds}
            self.ebt.on_control(link, Notes(notes), 0)
            self.ebt.on_control(link, Digest(0, (0,)), 0)
            self.serve()

    def relay(self):
        ebt, link = self.ebt, self.ebt.links[self.peers[0]]
        for feed in self.feeds[:STEPS]:
            run = Run(feed, HELD + 1, HELD + 1, [b""])
            assert ebt.on_run(link, run, 0)
            ebt.stored(feed, Head(HELD + 1), 0)
            ebt.fetching.settled(link.peer, run, 0)
            self.serve()

    def tick(self):
        for _ in range(STEPS):
            self.ebt.on_timer(0)
            self.serve()

    def block(self):
        for feed in self.feeds[-STEPS:]:
            self.ebt.block(feed, self.peers[0], True, 0)
            self.serve()

    def leave(self):
        for peer in self.peers:
            self.ebt.disconnect(peer, 0)


def microseconds(work):
    started = time.process_time()
    work()
    return 1e6 * (time.process_time() - started)


def bytes_a_pair(links, feeds):
    hub = Hub(links, feeds)
    tracemalloc.start()
    hub.connect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / (links * feeds)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| links | feeds | open | leave | memory | relay a message | block | idle tick |")
    print("|---|---|---|---|---|---|---|---|")
    for links, feeds in SHAPES:
        hub, pairs = Hub(links, feeds), links * feeds
        opening = microseconds(hub.connect) / pairs
        steps = [microseconds(step) / STEPS for step in (hub.relay, hub.block, hub.tick)]
        leaving = microseconds(hub.leave) / pairs
        cells = [f"{links:,}", f"{feeds:,}", f"{opening:.1f} µs", f"{leaving:.2f} µs"]
        cells += [f"{bytes_a_pair(links, feeds):.0f} B", *(f"{step:,.1f} µs" for step in steps)]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
