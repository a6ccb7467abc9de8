import pytest

from ebt_node.netproto.ssb.ping import PING, answer_pings
from tests.support.ssb_wire import DATA, ScriptedPeer, pass_time


async def pings_within(peer, seconds):
    await pass_time(seconds)
    return len(await peer.heard())


async def test_whoever_answered_starts_the_next_exchange():
    peer = ScriptedPeer(streams={PING: answer_pings})
    peer.open(1, PING, {"timeout": 10_000})
    for _ in range(2):
        peer.say(1, DATA, 1)
        assert await pings_within(peer, 0) == 1
        assert await pings_within(peer, 9) == 0
        assert await pings_within(peer, 1) == 1
        peer.say(1, DATA, 2)
        assert await pings_within(peer, 30) == 0


@pytest.mark.parametrize("args", [[], [None], [{"timeout": "soon"}], [{"timeout": 10**400}]])
async def test_odd_arguments_and_a_flood_get_one_answer(args):
    peer = ScriptedPeer(streams={PING: answer_pings})
    peer.open(1, PING, *args)
    for _ in range(5):
        peer.say(1, DATA, 1)
        await pass_time(1)
    assert [flags for _, flags, _ in await peer.heard()] == [DATA]
