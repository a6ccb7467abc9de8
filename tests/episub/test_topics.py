"""Episub routers together on the model network."""

import pytest

from ebt_node.netproto.episub.frames import Gossip, Graft
from ebt_node.sim.network import Network
from tests.support.episub import TOPIC, Routers


def over_a_swarm(size, seed, degree=3, **options):
    """Each node dials a few others for good, as a swarm would."""
    net = Routers(size, Network(seed), **options)
    random = net.network.random("links")
    public = [node for node in range(size) if not net.network.is_behind_nat(node)]
    for node in range(size):
        for peer in random.sample([peer for peer in public if peer != node], degree):
            net.network.connect(node, peer)
    net.clock.run(1)
    return net


def joined(size, **options):
    net = Routers(size, **options)
    net.subscribe(*range(size), through=0)
    net.clock.run(60)
    return net


def strangers(net, how_many):
    chosen = []
    for node in range(len(net.nodes)):
        if not set(chosen) & set(net.network.peers(node)):
            chosen.append(node)
    assert len(chosen) >= how_many
    return chosen[:how_many]


@pytest.mark.parametrize("subscribes_first", [True, False])
@pytest.mark.parametrize("nat", [(), (0,)])
def test_two_nodes_where_only_one_subscribes(subscribes_first, nat):
    net = Routers(2, nat=nat)
    if subscribes_first:
        net.subscribe(0)
    net.network.connect(0, 1)
    net.subscribe(0)
    net.clock.run(0.5)
    assert list(net.nodes[1].router.subscribers(TOPIC)) == [0]
    sent = net.publish(1)
    net.clock.run(0.2)
    assert net.received == {0: [sent]}
    net.clock.run(300)
    assert list(net.network.peers(0)) == [1], "a connection that it did not open stays"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("gap", [0, 200])
def test_three_subscribers_among_twenty_find_each_other(seed, gap):
    net = over_a_swarm(20, seed)
    subscribers = strangers(net, 3)
    for node in subscribers:
        net.clock.run(gap)
        net.subscribe(node)
    net.clock.run(3)
    sent = [net.publish(node) for node in subscribers]
    net.clock.run(1)
    assert net.received.keys() == set(subscribers)
    for got in net.received.values():
        assert sorted(got, key=sent.index) == sent


def test_a_few_subscribers_among_hundreds_find_each_other():
    net = over_a_swarm(300, 1)
    net.subscribe(10, 100, 200)
    net.clock.run(20)
    sent = net.publish(10)
    net.clock.run(1)
    assert net.received == {10: [sent], 100: [sent], 200: [sent]}


@pytest.mark.parametrize("seed", range(4))
def test_a_subscriber_behind_nat_dials_one_that_comes_later(seed):
    net = over_a_swarm(20, seed, nat=[0])
    hidden, public = strangers(net, 2)
    net.subscribe(hidden)
    net.clock.run(200)
    net.subscribe(public)
    net.clock.run(3)
    assert net.links(public).eager == (hidden,)


@pytest.mark.parametrize("seed", range(4))
def test_the_first_message_of_a_distant_sender_that_does_not_subscribe_arrives(seed):
    net = over_a_swarm(20, seed)
    sender, *subscribers = strangers(net, 4)
    net.subscribe(*subscribers)
    net.clock.run(10)
    sent = net.publish(sender)
    net.clock.run(5)
    assert net.received == {node: [sent] for node in subscribers}
    net.clock.run(200)
    assert not set(subscribers) & set(net.network.peers(sender)), "its links close in the end"


def test_a_sender_outside_the_topic_goes_on_when_its_eager_link_dies():
    net = over_a_swarm(20, 1)
    net.subscribe(*range(1, 20))
    net.clock.run(20)
    net.publish(0)
    net.clock.run(2)
    net.network.crash(net.links(0).eager[0])
    sent = net.publish(0)
    net.clock.run(4)
    assert all(net.received[node][-1] == sent for node in net.network.living()[1:])


@pytest.mark.parametrize("sender_subscribes", [True, False])
def test_a_subscriber_gets_what_was_sent_since_it_subscribed_and_nothing_older(sender_subscribes):
    net = Routers(2)
    if sender_subscribes:
        net.subscribe(0)
    net.publish(0)
    net.clock.run(1)
    net.subscribe(1)
    net.clock.run(1)
    sent = net.publish(0)
    net.network.connect(0, 1)
    net.clock.run(5)
    assert net.received[1] == [sent]


def test_one_message_makes_a_tree_that_both_ends_agree_on():
    net = joined(30, hop_threshold=30)  # So that only a repair would graft.
    net.publish(3)
    net.clock.run(2)
    edges = {(node, peer) for node in range(30) for peer in net.links(node).eager}
    assert edges == {(peer, node) for node, peer in edges}
    assert len(edges) == 2 * 29
    net.sent.clear()
    net.publish(3)
    net.clock.run(1)
    assert (net.sent[Gossip], net.sent[Graft]) == (29, 0)


@pytest.mark.parametrize("eager_repair", [False, True])
def test_the_tree_heals_round_a_dead_branch(eager_repair):
    net = joined(30, eager_repair=eager_repair)
    net.publish(3)
    net.clock.run(2)
    for node in net.links(3).eager[:2]:
        net.network.crash(node)
    sent = []
    for _ in range(6):
        sent.append(net.publish(3))
        net.clock.run(2)
    assert all(net.received[node][1:] == sent for node in net.network.living())


def test_announcements_make_up_for_lost_frames():
    net = joined(30)
    net.network.loss = 0.05
    for _ in range(30):
        net.publish(3)
        net.clock.run(0.5)
    net.clock.run(5)
    assert [len(net.received[node]) for node in range(30)] == [30] * 30


def test_a_node_that_was_cut_off_for_a_while_catches_up():
    net = joined(12)
    net.network.partition([5])
    sent = net.publish(3)
    net.clock.run(5)
    net.network.heal()
    net.clock.run(15)
    assert net.received[5] == [sent]


def test_a_sender_outside_the_topic_finds_a_subscriber_again_that_was_frozen():
    net = Routers(2)
    net.subscribe(0)
    net.network.connect(0, 1)
    net.publish(1)
    net.clock.run(1)
    net.network.stall(0, 70)
    net.clock.run(69)
    assert not net.nodes[1].router.subscribers(TOPIC)
    net.clock.run(2)
    sent = net.publish(1)
    net.clock.run(1)
    assert net.received[0][-1] == sent


def test_unsubscribing_stops_delivery_and_subscribing_again_resumes_it():
    net = joined(10)
    net.call(4, "unsubscribe", TOPIC)
    net.publish(3)
    net.clock.run(2)
    assert not net.links(4).eager + net.links(4).lazy
    net.subscribe(4)
    net.clock.run(2)
    sent = net.publish(3)
    net.clock.run(2)
    assert net.received[4] == [sent]
