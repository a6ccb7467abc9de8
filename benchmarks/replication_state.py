"""What the EBT state machine alone costs, with many feeds or many links: no disk, no socket.

Run it as `python -m benchmarks.replication_state`. A small node stands beside the large ones,
since no step that is taken for each message may cost more because there are more feeds.
"""

import argparse
import sys
import time
from multiprocessing import get_context

import psutil

from ebt_node.netproto.ebt.frames import Digest, Note, Notes, Run
from ebt_node.replication.core import Ebt
from ebt_node.replication.settings import Settings
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids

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
            while link.has_notes() or link.frames:
                ebt.take_frames(link)
            for read in ebt.take_reads(link, 256):
                ebt.sending(link, Run(*read, [b""]))
        ebt.next_deadline()

    def connect(self):
        for peer in self.peers:
            link = self.ebt.connect(peer, {}, 0, dialled=False, native=True)
            # As from a codec, each note brings a number of its own.
            notes = {feed: Note(int(str(HELD)), True) for feed in self.feeds}
            self.ebt.on_control(link, Notes(notes), 0)
            self.serve()
            self.ebt.on_control(link, Digest(0, (0,)), 0)
            self.serve()

    def relay(self):
        for feed in self.feeds[:STEPS]:
            self._take(self.ebt.links[self.peers[0]], Run(feed, HELD + 1, HELD + 1, [b""]))

    def tick(self):
        for _ in range(STEPS):
            self.ebt.on_timer(0)
            self.serve()

    def block(self):
        for feed in self.feeds[-STEPS:]:
            self.ebt.block(feed, self.peers[0], True, 0)
            self.serve()

    def fetch(self):
        """One peer turns out to be ahead in every feed, and sends them while we show progress."""
        ebt, link = self.ebt, self.ebt.links[self.peers[-1]]
        ebt.on_control(link, Notes(dict.fromkeys(self.feeds, Note(HELD + 2, True))), 0)
        self.serve()
        ebt.fetching.progress()

        def steps():
            for feed in self.feeds[:STEPS]:
                self._take(link, Run(feed, HELD + 2, HELD + 2, [b""]))
                ebt.fetching.progress()

        return steps

    def _take(self, link, run):
        assert self.ebt.on_run(link, run, 0)
        self.ebt.stored(run.feed, Head(run.last), 0)
        self.ebt.settled(link.peer, run, 0)
        self.serve()

    def leave(self):
        for peer in self.peers:
            self.ebt.disconnect(peer, 0)


def microseconds(work):
    started = time.process_time()
    work()
    return 1e6 * (time.process_time() - started)


def measure(links, feeds):
    hub, pairs, process = Hub(links, feeds), links * feeds, psutil.Process()
    before = process.memory_info().rss
    opening = microseconds(hub.connect) / pairs
    memory = (process.memory_info().rss - before) / 2**20
    steps = [microseconds(step) / STEPS for step in (hub.relay, hub.block, hub.tick)]
    steps.insert(1, microseconds(hub.fetch()) / STEPS)
    leaving = microseconds(hub.leave) / pairs
    times = [f"{step:,.1f} µs" for step in (opening, leaving, *steps)]
    return [f"{links:,}", f"{feeds:,}", f"{memory:.0f} MiB", *times]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Links | Feeds | Memory | Open | Leave | Relay | Relay in a sync | Block | Idle tick |")
    print("|---|---|---|---|---|---|---|---|---|")
    # Each in a new process, so that none reuses the memory of the last.
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for shape in SHAPES:
            print("|", " | ".join(pool.apply(measure, shape)), "|", flush=True)


if __name__ == "__main__":
    main()
