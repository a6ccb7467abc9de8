"""Lines of limited bandwidth, on links with a delay of 0.1 s."""

import pytest

from ebt_node.sim.network import Network
from tests.sim.test_network import Recorder


def star(*bandwidths):
    """Node 0 is linked to each of the others. Returns the network and each node's events."""
    network, nodes = Network(1, lambda a, b: 0.1), [Recorder() for _ in bandwidths]
    for node, bandwidth in zip(nodes, bandwidths, strict=True):
        network.add(node, bandwidth=bandwidth)
    for peer in range(1, len(nodes)):
        network.connect(0, peer)
    for node in nodes:
        node.events.clear()
    return network, [node.events for node in nodes]


def times(events):
    return [time for time, _, _ in events]


@pytest.mark.parametrize("rates", [(1e6, None), (None, 1e6), (1e6, 1e6), (1e6, 1e9), (1e9, 1e6)])
def test_a_frame_takes_the_time_of_the_slower_line_and_not_of_both(rates):
    network, (_, bob) = star(*rates)
    network.send(0, 1, "large", 2_000_000)
    network.clock.run(10)
    assert times(bob) == [pytest.approx(2.1, abs=0.011)]
    assert network.counters["bytes"] == 2_000_000


def test_copies_share_the_senders_line_and_senders_share_the_receivers():
    network, (hub, *leaves) = star(1e6, None, None, None)
    network.send_all(0, [1, 2, 3], "out", 1_000_000)
    for leaf in (1, 2):
        network.send(leaf, 0, "in", 1_000_000)
    network.clock.run(10)
    assert [times(leaf) for leaf in leaves] == [[pytest.approx(3.1, abs=0.021)]] * 3
    assert times(hub) == [pytest.approx(2.1, abs=0.011)] * 2


def test_a_large_frame_holds_up_its_own_link_and_a_hang_up_but_no_other_link():
    network, (_, bob, cat) = star(1e6, 1e6, 1e6)
    network.send(0, 1, "large", 1_000_000)
    network.send_all(0, [1, 2], "small", 10)
    network.hang_up(0, 1)
    network.clock.run(10)
    assert [what for _, what, _ in bob] == ["large", "small", "down"]
    assert times(bob)[1] > 1.1 and times(cat) == [pytest.approx(0.11, abs=0.001)]


def test_what_waits_for_a_broken_link_gives_up_the_line():
    network, (_, bob, cat) = star(1e6, None, None)
    network.send_all(0, [1, 2], "large", 1_000_000)
    network.cut(0, 1)
    network.clock.run(10)
    assert [what for _, what, _ in bob] == ["down"]
    assert times(cat) == [pytest.approx(1.1, abs=0.011)]
    assert network.counters["bytes"] == network.bytes_moved(0) == 1_000_000


def test_a_sender_can_wait_until_its_queue_is_empty():
    network, _ = star(1e6, None)
    network.send(0, 1, "large", 500_000)
    sent_at = []
    network.when_sent(0, 1, lambda: sent_at.append(network.clock.now))
    network.clock.run(10)
    assert sent_at == [pytest.approx(0.5)]
