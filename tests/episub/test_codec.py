import contextlib
from typing import get_args

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import ProtocolError
from ebt_node.netproto.episub import frames as f
from ebt_node.netproto.episub.codec import MAX_ITEMS, decode_frame, encode_frame
from ebt_node.netproto.libp2p.rpc import decode_message, encode_message
from ebt_node.netproto.pubsub import (
    MAX_DATA_BYTES,
    MAX_FRAME_BYTES,
    MAX_MESSAGE_ID_BYTES,
    MAX_TOPIC_BYTES,
    TopicMessage,
)
from tests.support.episub import at, id_of


def wired(data):
    """A message as it is after crossing a link."""
    return decode_message(encode_message(TopicMessage("t", data)))


EXAMPLES = [
    f.Ping(2**32 - 1),
    f.Pong(0),
    f.GetTopics(),
    f.Topics(None, ("t", "née"), ("u",)),
    f.GetNodes("t", ("a", "b"), 3, "a.example:1"),
    f.Nodes("t", (at("a"), f.Contact("b", None)), ("c",)),
    f.Join("t", at("a"), 6),
    f.ForwardJoin("t", at("a"), 0),
    f.Neighbor("t", f.Intent.UPDATE, ("a", "b")),
    f.Disconnect("t"),
    f.Leave("t", "a", 1),
    f.Shuffle("t", at("a"), (at("b"),), 2),
    f.ShuffleReply("t", (at("b"),)),
    f.Gossip("t", (wired(b"one"), wired(b"")), 4),
    f.IHave("t", ((b"id", 2),)),
    f.Graft("t", (b"id",)),
    f.Prune("t"),
    f.CatchUp("t", 1500),
]


def test_every_frame_survives_the_wire_under_its_fixed_number():
    assert {type(frame) for frame in EXAMPLES} == set(get_args(f.Frame))
    for number, frame in enumerate(EXAMPLES):
        [data] = encode_frame(frame)
        assert msgpack.unpackb(data)[0] == number
        assert repr(decode_frame(data)) == repr(frame)


def test_the_bytes_of_a_join():
    data = b"\x94\x06\xa1t\x92\xa1a\xc0\x03"
    assert encode_frame(f.Join("t", f.Contact("a", None), 3)) == [data]


def test_later_frames_and_fields_are_skipped():
    assert decode_frame(msgpack.packb([99, "anything"])) is None
    assert decode_frame(msgpack.packb([16, "t", "new"])) == f.Prune("t")


@pytest.mark.parametrize(
    ("limit", "values"),
    [
        (MAX_TOPIC_BYTES, lambda n: [16, "t" * n]),
        (MAX_TOPIC_BYTES // 2, lambda n: [16, "é" * n]),
        (f.MAX_PEER_BYTES, lambda n: [10, "t", "p" * n, 0]),
        (f.MAX_TTL, lambda n: [10, "t", "p", n]),
        (f.MAX_ADDRESS_BYTES, lambda n: [3, "a" * n, [], []]),
        (f.MAX_PEERS_LISTED, lambda n: [8, "t", 0, ["p"] * n]),
        (f.MAX_HOPS, lambda n: [14, "t", [[b"id", n]]]),
        (MAX_MESSAGE_ID_BYTES, lambda n: [15, "t", [b"i" * n]]),
        (MAX_ITEMS, lambda n: [15, "t", [b"i"] * n]),
    ],
)
def test_each_limit_is_exact(limit, values):
    assert decode_frame(msgpack.packb(values(limit))) is not None
    with pytest.raises(ProtocolError):
        decode_frame(msgpack.packb(values(limit + 1)))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xc1",
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        b"\x92\x10\xa1\xff",
        b"\x92\x10\xa1t-trailing",
        b"\x92\x00\xd7\xff" + b"\xff" * 8,
        *map(msgpack.packb, [7, [], ["0"], [-1], [True, 1], [0], [0, True], [0, 1.0], [16, ""]]),
        *map(msgpack.packb, [[16, b"t"], [6, "t", ["a"], 1], [8, "t", 3, []], [0, {"a": 1}]]),
        msgpack.packb([13, "t", [b"bad"], 1]),
    ],
    ids=lambda data: data[:12].hex(),
)
def test_a_malformed_frame_is_the_peers_fault(data):
    with pytest.raises(ProtocolError, match="the peer's episub"):
        decode_frame(data)


@given(st.sampled_from(EXAMPLES), st.integers(0, 80), st.binary(max_size=4), st.integers(0, 3))
def test_a_damaged_frame_raises_nothing_else(frame, place, inserted, removed):
    [data] = encode_frame(frame)
    place %= len(data)
    with contextlib.suppress(ProtocolError):
        decoded = decode_frame(data[:place] + inserted + data[place + removed :])
        assert decoded is None or isinstance(decoded, f.Frame)


@pytest.mark.parametrize(
    ("frame", "names"),
    [
        (f.IHave("t", [(id_of(n), 1) for n in range(500)]), ["summaries"]),
        (f.Graft("t", [id_of(n) for n in range(500)]), ["ids"]),
        (f.Gossip("t", [wired(bytes([n]) * 90) for n in range(99)], 1), ["messages"]),
        (f.Nodes("t", [at(f"peer{n}") for n in range(99)]), ["contacts"]),
        (f.Topics("a", [f"in{n}" for n in range(400)], ["x" * 200] * 9), ["joined", "left"]),
    ],
)
def test_a_long_frame_is_split_and_nothing_is_lost(frame, names):
    parts = encode_frame(frame, 1024)
    assert len(parts) > 1 and max(map(len, parts)) <= 1024
    for name in names:
        items = [item for part in parts for item in getattr(decode_frame(part), name)]
        assert items == getattr(frame, name)


def test_many_tiny_items_are_split_by_count():
    parts = encode_frame(f.Graft("t", [b"i"] * (MAX_ITEMS + 1)))
    assert sum(len(decode_frame(part).ids) for part in parts) == MAX_ITEMS + 1


def test_the_largest_message_fits_and_a_frame_past_the_limit_is_refused():
    gossip = f.Gossip("t", (wired(bytes(MAX_DATA_BYTES)),), 1)
    [data] = encode_frame(gossip)
    assert decode_frame(data) == gossip
    with pytest.raises(ProtocolError, match="1,024"):
        encode_frame(gossip, 1024)
    with pytest.raises(ProtocolError, match=f"limit is {MAX_FRAME_BYTES:,}"):
        decode_frame(bytes(MAX_FRAME_BYTES + 1))
