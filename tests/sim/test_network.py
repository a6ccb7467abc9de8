import io
from statistics import mean

import pytest

from ebt_node.sim.latency import LATENCY_MODELS
from ebt_node.sim.network import Network
from ebt_node.sim.trace import Trace


class Recorder:
    def __init__(self):
        self.events = []

    def link_up(self, peer, outbound, now):
        self.events.append((round(now, 6), "dialled" if outbound else "answered", peer))

    def link_down(self, peer, now):
        self.events.append((round(now, 6), "down", peer))

    def receive(self, peer, frame, now):
        self.events.append((round(now, 6), frame, peer))

    def wake(self, now):
        self.events.append((round(now, 6), "wake", None))


def pair(linked=True, nat=False, **options):
    network = Network(1, lambda a, b: 0.1, **options)
    ann, bob = Recorder(), Recorder()
    network.add(ann)
    network.add(bob, nat=nat)
    if linked:
        network.connect(0, 1)
        ann.events.clear()
        bob.events.clear()
    return network, ann.events, bob.events


def test_two_dials_that_cross_make_one_link_after_a_round_trip():
    network, ann, bob = pair(linked=False)
    network.dial(0, 1)
    network.dial(1, 0)
    network.clock.run(5)
    assert (ann, bob) == ([(0.2, "dialled", 1)], [(0.2, "answered", 0)])


def test_a_node_behind_nat_dials_out_and_cannot_be_dialled():
    network, ann, bob = pair(linked=False, nat=True)
    network.dial(0, 1)
    network.clock.run(2)
    network.dial(1, 0)
    network.clock.run(2)
    assert ann == [(1.2, "down", 1), (2.2, "answered", 1)]
    assert bob == [(2.2, "dialled", 0)]


def test_a_hang_up_arrives_behind_the_frames_sent_before_it():
    network, ann, bob = pair()
    network.send(0, 1, "bye")
    network.send(1, 0, "too late")
    network.hang_up(0, 1)
    network.clock.run(5)
    assert (ann, bob) == ([(0, "down", 1)], [(0.1, "bye", 0), (0.1, "down", 0)])


def test_a_crash_is_silent_until_it_is_detected():
    network, ann, bob = pair()
    network.wake_at(1, 0.5)
    network.crash(1)
    network.send(0, 1, "hello?")
    network.clock.run(5)
    assert (ann, bob) == ([(1.1, "down", 1)], [])
    assert network.living() == [0]


def test_a_quick_restart_ends_the_old_link_before_the_new_one_begins():
    network, ann, _ = pair()
    network.send(0, 1, "for the old life")
    network.restart(1, reborn := Recorder())
    network.dial(1, 0)
    network.clock.run(5)
    assert ann == [(0.2, "down", 1), (0.2, "answered", 1)]
    assert reborn.events == [(0.2, "dialled", 0)]


def test_a_stalled_node_catches_up_in_order():
    network, _, bob = pair()
    network.stall(1, 2)
    network.send(0, 1, "first")
    network.wake_at(1, 1)
    network.clock.after(1.5, network.send, 0, 1, "second")
    network.clock.run(5)
    assert bob == [(2, "first", 0), (2, "wake", None), (2, "second", 0)]


def test_a_partition_breaks_links_and_refuses_dials_until_it_heals():
    network, ann, bob = pair()
    network.partition([1])
    network.clock.run(2)
    assert ann == [(1.1, "down", 1)]
    assert bob == [(1.1, "down", 0)]
    assert not network.connect(0, 1)
    network.heal()
    assert network.connect(0, 1)


@pytest.mark.parametrize("retransmit", [False, True])
def test_loss_drops_or_delays_frames_and_never_reorders_them(retransmit):
    network, _, bob = pair(loss=0.2, retransmit=retransmit)
    for number in range(1000):
        network.clock.after(number / 100, network.send, 0, 1, number)
    network.clock.run(20)
    received = [frame for _, frame, _ in bob]
    assert received == sorted(received)
    assert 150 < network.counters["lost"] < 250
    assert len(received) == 1000 - (0 if retransmit else network.counters["lost"])


def test_a_node_has_one_timer():
    network, ann, _ = pair()
    for time in (3, 1, 2):
        network.wake_at(0, time)
    assert network.clock.run_until(lambda: bool(ann), timeout=10)
    assert not network.clock.run_until(lambda: len(ann) > 1, timeout=10, step=1)
    assert ann == [(2, "wake", None)]


def test_churn_replaces_nodes_one_by_one():
    network, _, _ = pair()
    network.churn([0, 1], 4, lambda: network.add(Recorder()))
    network.clock.run(2)
    assert network.living() == [1, 2]
    network.clock.run(2)
    assert network.living() == [2, 3]


def test_the_trace_reads_as_a_story():
    network, _, _ = pair(trace=Trace(text := io.StringIO(), str))
    network.send(0, 1, "hello")
    network.clock.run(1)
    assert text.getvalue() == "   0.000000     0 links to 1\n   0.100000     1 <- 0 hello\n"


@pytest.mark.parametrize("model", LATENCY_MODELS)
def test_latency_is_the_same_both_ways_and_within_its_range(model):
    latency = LATENCY_MODELS[model](7, 0.01, 0.15)
    delays = [latency(0, node) for node in range(1, 500)]
    assert delays == [latency(node, 0) for node in range(1, 500)]
    assert 0.01 <= min(delays) < 0.02 < 0.05 < mean(delays) < max(delays) <= 0.15


def test_by_place_no_detour_is_shorter_than_the_direct_way():
    latency = LATENCY_MODELS["place"](7, 0.01, 0.15)
    assert all(latency(0, 1) <= latency(0, via) + latency(via, 1) for via in range(2, 500))
