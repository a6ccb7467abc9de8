"""Named replicas on links of 10 ms, with a transcript of all that they say."""

from copy import deepcopy
from itertools import combinations
from textwrap import dedent

from ebt_node.netproto.ebt.frames import Note, Notes, Run
from ebt_node.replication.settings import Settings
from ebt_node.sim.network import Network
from ebt_node.sim.replica import TRUNK, Disk
from ebt_node.sim.replicas import Replicas, describe

LATENCY = 0.01
# Longer than any wait for a source.
LONG_ENOUGH = 100


def lazy(sequence, **fields):
    return Note(sequence, False, **fields)


def eager(sequence, **fields):
    return Note(sequence, True, **fields)


class Puppet:
    """A peer that says only what the test makes it say."""

    def __init__(self, net, name):
        self.net, self.name = net, name
        self.node = net.numbers[name] = net.network.add(self)
        net.names.append(name)

    def say(self, peer, frame):
        self.net.record(self.name, peer.name, frame)
        self.net.network.send(self.node, peer.node, frame)

    def notes(self, peer, **notes):
        self.say(peer, Notes(notes))

    def messages(self, peer, feed, first, last, branch=TRUNK):
        self.say(peer, Run(feed, first, last, [branch]))

    def link_up(self, *event):
        pass

    link_down = receive = wake = link_up


class Net(Replicas):
    def __init__(self, seed=None, **settings):
        """With a seed, each link has a latency of its own."""
        network = Network(0, lambda a, b: LATENCY) if seed is None else Network(seed)
        super().__init__(network, Settings(**settings))
        self.lines = []

    def node(self, name, *follows, classic=False, **holds):
        """It follows what it holds, and its own feed only if that is named."""
        replica = self.add(name, Disk())
        replica.unfollow(name)
        replica.follow(*follows, *holds)
        for feed, sequence in holds.items():
            replica.hold(feed, sequence)
        if classic:
            self.classic.add(name)
        return replica

    def puppet(self, name, peer, *, classic=True, dials=False, **notes):
        """Connects to `peer`, and opens with these notes."""
        puppet = Puppet(self, name)
        if classic:
            self.classic.add(name)
        self.connect(*((puppet, peer) if dials else (peer, puppet)))
        puppet.notes(peer, **notes)
        return puppet

    def connect(self, *path):
        """Each dials the next."""
        for index in range(1, len(path)):
            assert self.network.connect(path[index - 1].node, path[index].node)

    def mesh(self, *nodes):
        for pair in combinations(nodes, 2):
            self.connect(*pair)

    def hang_up(self, node, peer):
        self.network.hang_up(node.node, peer.node)
        self.run(2 * LATENCY)

    def sync(self, dialler, answerer):
        self.connect(dialler, answerer)
        self.settle()
        self.hang_up(dialler, answerer)

    def backup(self, node):
        return deepcopy(node.disk)

    def run(self, seconds):
        self.network.clock.run(seconds)

    def run_until(self, condition):
        """Returns how long it took."""
        start = self.network.clock.now
        assert self.network.clock.run_until(condition, LONG_ENOUGH)
        return self.network.clock.now - start

    def settle(self):
        self.run(LONG_ENOUGH)
        assert self.leaks == []

    def converge(self):
        self.settle()
        assert list(self.faults()) == [], f"seed {self.network.seed}"

    def send(self, sender, peer, frame):
        self.record(sender.name, peer, frame)
        super().send(sender, peer, frame)

    def record(self, sender, peer, frame):
        self.lines.append(f"{sender} > {peer}: {describe(frame)}")

    def said(self, *words):
        """The lines since the last look that have all these words."""
        lines, self.lines = self.lines, []
        return [line for line in lines if all(word in line for word in words)]

    def begin(self):
        """Let all come to rest, and start a new transcript."""
        self.settle()
        self.lines.clear()

    def expect(self, transcript, *words):
        self.settle()
        said = "\n".join(self.said(*words))
        assert said == dedent(transcript).strip(), f"what was said instead:\n{said}"


def held(node, feed):
    return node.disk.head(feed).sequence


def source(node, feed):
    return node.ebt.fetching.sources.of(feed)
