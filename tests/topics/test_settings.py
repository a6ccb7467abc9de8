"""The `[topics]` table, and the streams' own bad input."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ebt_node import InvalidInputError, NetworkError, NotFoundError
from ebt_node.config.loading import load_config
from ebt_node.config.pubsub_settings import topic_settings
from ebt_node.netproto.pubsub import js_id
from ebt_node.node.node import services_of
from ebt_node.node.pubsub import ssb, swarm
from tests.support.topics import heard, topics

MANUAL = Path(__file__).parents[2] / "docs/guides/topics.md"


def load(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    return topic_settings(load_config(tmp_path / "config.toml", {}))


def test_the_manuals_example_reaches_the_routers(tmp_path):
    settings = load(tmp_path, re.search(r"```toml\n(.*?)```", MANUAL.read_text(), re.S)[1])
    gossipsub, scoring = settings.gossipsub, settings.gossipsub.scoring
    assert (gossipsub.d, gossipsub.message_id, scoring.gossip_threshold) == (8, js_id, -20)
    assert (scoring.of_topic("prices").quota, scoring.of_topic("chat").quota) == (5, 0)
    assert scoring.of_topic("prices").invalid_weight == -100
    assert settings.episub.membership.random_links == 5
    assert settings.episub.max_data_bytes == gossipsub.max_data_bytes == 65536


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('router = "gossip"', "router is 'gossip'; did you mean gossipsub"),
        ("topics.signin = 1", "'topics.signin'; did you mean signing"),
        ('topics.signing = "none"', "choose one of StrictSign, StrictNoSign"),
        ('topics.message_id = "go"', "choose one of auto, spec"),
        ("topics.max_data_bytes = 2000000", "at most 1,048,576"),
        ('topics.relay = [""]', "1 to 256 bytes"),
        ('topics.direct = ["/ip4/127.0.0.1/tcp/1"]', "add /p2p/ID"),
        ("topics.gossipsub.d_low = 7", r"d_low \(7\) is above d \(6\)"),
        ('topics.gossipsub.d = "6"', "topics.gossipsub.d must be a whole number"),
        ('topics.gossipsub.message_id = "js"', "write it as topics.message_id"),
        ("topics.scoring.gossip_threshold = -99", "publish_threshold .* is above gossip_threshold"),
        ("topics.scoring.topic_cap = -1", "topic_cap is -1"),
        ("topics.scoring.app_weight = nan", "app_weight is nan"),
        ("topics.scoring.topics = 3", "topics.scoring.topics must be a table"),
        ("topics.scoring.topics.chat.wieght = 1", "chat.wieght'; did you mean weight"),
        ("topics.episub.cache_ttl = 0.2", "cache_ttl is 0.2"),
        ("topics.membership.max_active = 3", "max_active"),
        ("topics.libp2p.max_streams = 0", "max_streams must be"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        load(tmp_path, text)


async def test_a_smaller_limit_holds_for_our_messages_and_for_those_of_peers(nodes):
    strict = await nodes.start(settings=topics(max_data_bytes=10))
    lax = await nodes.start(connect=strict.address)
    with pytest.raises(InvalidInputError, match="11 bytes and the limit is 10"):
        await strict.broadcast("chat", bytes(11))
    async with strict.subscribe("chat") as chat:
        for size in (11, 10):
            await lax.broadcast("chat", bytes(size), min_peers=1)
        assert await heard(chat) == [bytes(10)]


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        (ssb.METHOD, [], "expected"),
        (ssb.METHOD, [{"version": 2, "protocols": []}], "expected"),
        (ssb.METHOD, [{"version": 1, "protocols": "/floodsub/1.0.0"}], "expected"),
        (ssb.METHOD, [{"version": 1, "protocols": [{}, "/meshsub/9"]}], "speaks only /meshsub"),
        (swarm.METHOD, ["join"], "expected"),
    ],
)
async def test_a_bad_opening_costs_only_its_stream(nodes, method, arguments, cause):
    ann, bob = await nodes.several(2)
    await bob.connect(ann.address)
    with pytest.raises(NetworkError, match=cause):
        await services_of(bob).manager.peers[ann.id].connection.open(method, *arguments).receive()
    async with ann.subscribe("chat") as chat:
        await bob.broadcast("chat", "still here", min_peers=1)
        assert await heard(chat) == [b"still here"]


async def test_only_a_gossipsub_peer_can_be_rated(nodes):
    ann, bob = await nodes.start(router="floodsub"), await nodes.start()
    with pytest.raises(InvalidInputError, match="only gossipsub"):
        ann.rate_peer(bob.id, 1)
    with pytest.raises(NotFoundError, match="no gossipsub link"):
        bob.rate_peer(ann.id, 1)
    with pytest.raises(InvalidInputError, match="must be a number"):
        bob.rate_peer(ann.id, "1")


def test_importing_the_node_loads_neither_the_routers_nor_noise():
    heavy = {"noise", "cryptography", "ebt_node.node.pubsub.service"}
    script = f"import sys; from ebt_node import Node; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
