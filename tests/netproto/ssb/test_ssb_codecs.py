import json
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nacl.bindings import crypto_secretbox_easy
from nacl.signing import SigningKey

from ebt_node.errors import InvalidInputError, ProtocolError
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.address import MAIN_NETWORK
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.handshake import ClientHandshake, HandshakeError, ServerHandshake
from ebt_node.netproto.ssb.muxrpc import BodyKind, Decoder, Packet
from tests.support.public_data import public_file
from tests.support.ssb_wire import CLIENT_KEY, SERVER_KEY, hello, pieces

KEY, NONCE = b"k" * 32, b"\xff" * 24  # The counter wraps at once.
CUTS = st.lists(st.integers(0, 30_000), max_size=30)


def vectors():
    return json.loads(public_file("wire-vectors.json").read_text())


def shake(client, server, damage=lambda index, message: message):
    messages = [client.start()]
    for index, side in enumerate((server, client, server, client)):
        assert len(messages[-1]) == side.expected
        messages.append(side.receive(damage(index, messages[-1])))
    return messages[:4]


def sides(admit=lambda key: True):
    return (
        ClientHandshake(CLIENT_KEY, MAIN_NETWORK, b"a" * 32, bytes(SERVER_KEY.verify_key)),
        ServerHandshake(SERVER_KEY, MAIN_NETWORK, b"b" * 32, admit),
    )


def test_the_handshake_matches_the_javascript_vectors():
    v = {name: bytes.fromhex(value) for name, value in vectors()["handshake"].items()}
    caps = v["network_key"]
    client = ClientHandshake(
        SigningKey(v["client_seed"]), caps, v["client_ephemeral_secret"], v["server_public"]
    )
    server = ServerHandshake(SigningKey(v["server_seed"]), caps, v["server_ephemeral_secret"], bool)
    assert shake(client, server) == [v[f"message_{n}"] for n in (1, 2, 3, 4)]
    for sender, receiver, way in (
        (client.session, server.session, "client_to_server"),
        (server.session, client.session, "server_to_client"),
    ):
        assert sender.send_key == receiver.receive_key == v[f"{way}_key"]
        assert sender.send_nonce == receiver.receive_nonce == v[f"{way}_nonce"]


def test_each_side_learns_the_others_key():
    client, server = sides()
    shake(client, server)
    assert client.session.remote_key == bytes(SERVER_KEY.verify_key)
    assert server.session.remote_key == bytes(CLIENT_KEY.verify_key)


@given(st.integers(0, 3), st.integers(0, 111), st.integers(1, 255))
def test_any_changed_byte_fails_the_handshake(which, place, change):
    def damage(index, message):
        changed = bytearray(message)
        changed[place % len(message)] ^= change if index == which else 0
        return bytes(changed)

    client, server = sides()
    with pytest.raises(HandshakeError):
        shake(client, server, damage)
    assert client.session is None


def test_a_client_that_claims_anothers_key_is_not_even_put_to_admit():
    asked = []
    impostor = SigningKey(bytes(CLIENT_KEY))
    impostor.verify_key = SigningKey(b"x" * 32).verify_key
    client = ClientHandshake(impostor, MAIN_NETWORK, b"a" * 32, bytes(SERVER_KEY.verify_key))
    _, server = sides(admit=asked.append)
    with pytest.raises(HandshakeError, match="could not prove its key"):
        shake(client, server)
    assert asked == []


def test_an_ephemeral_key_of_low_order_is_refused():
    _, server = sides()
    with pytest.raises(HandshakeError, match="could not prove its key"):
        server.receive(hello(bytes(32)))


@pytest.mark.parametrize("name", ["ebt_replicate_call", "nonce_carry_and_split"])
def test_the_box_stream_matches_the_javascript_vectors(name):
    vector = vectors()["box_streams"][name]
    secrets = bytes.fromhex(vector["key"]), bytes.fromhex(vector["nonce"])
    writes = [bytes.fromhex(write) for write in vector["writes"]]
    boxer, unboxer = Boxer(*secrets), Unboxer(*secrets)
    stream = b"".join(map(boxer.seal, writes)) + boxer.goodbye()
    assert stream.hex() == vector["stream_with_goodbye"]
    assert b"".join(unboxer.feed(stream)) == b"".join(writes)
    assert unboxer.ended


@given(st.lists(st.sampled_from([0, 1, 34, 4095, 4096, 4097, 9000]), max_size=5), CUTS)
def test_a_box_stream_reads_the_same_however_it_is_split(sizes, cuts):
    writes = [bytes(n % 251 for n in range(size)) for size in sizes]
    boxer, unboxer = Boxer(KEY, NONCE), Unboxer(KEY, NONCE)
    stream = b"".join(map(boxer.seal, writes)) + boxer.goodbye() + b"ignored" * 9
    frames = [frame for piece in pieces(stream, cuts) for frame in unboxer.feed(piece)]
    assert b"".join(frames) == b"".join(writes)
    assert len(frames) == sum(-(-size // 4096) for size in sizes)
    assert unboxer.ended


@given(st.integers(0, 39))
def test_a_damaged_frame_is_refused_after_the_good_ones(place):
    boxer = Boxer(KEY, NONCE)
    good, bad = boxer.seal(b"first"), bytearray(boxer.seal(b"second"))
    bad[place] ^= 1
    frames = Unboxer(KEY, NONCE).feed(good + bytes(bad))
    assert next(frames) == b"first"
    with pytest.raises(ProtocolError, match="damaged or forged"):
        next(frames)


def test_an_oversized_frame_is_refused_from_its_header():
    header = crypto_secretbox_easy((4097).to_bytes(2) + b"t" * 16, NONCE, KEY)
    with pytest.raises(ProtocolError, match="frame of 4097 bytes"):
        list(Unboxer(KEY, NONCE).feed(header))


def decode(chunks, decoder):
    runs = [run for chunk in chunks for run in decoder.feed(chunk)]
    return [(run.number, run.flags, packet.body) for run in runs for packet in run.packets]


PACKETS = st.tuples(
    st.sampled_from([1, -1, 2**31 - 1, -(2**31)]),
    st.sampled_from([2, 8, 9, 10, 14]),
    st.binary(min_size=1, max_size=40),
)


@given(st.lists(PACKETS, max_size=30), CUTS)
def test_packets_read_the_same_however_they_are_split(packets, cuts):
    data = b"".join(muxrpc.encode(number, flags, [body]) for number, flags, body in packets)
    decoder = Decoder()
    assert decode(pieces(data + muxrpc.GOODBYE + data, cuts), decoder) == packets
    assert decoder.ended


@given(st.lists(st.sampled_from([b"\0", b"\0\0\0", b"\1", b"\2", b"\3", b"\n"]), max_size=60), CUTS)
def test_noise_has_the_same_outcome_however_it_is_split(parts, cuts):
    def outcome(chunks):
        try:
            return decode(chunks, Decoder(max_packet_bytes=300))
        except ProtocolError as error:
            return str(error)

    assert outcome(pieces(b"".join(parts), cuts)) == outcome([b"".join(parts)])


def test_the_packet_limit_is_judged_from_the_header_alone():
    assert list(Decoder().feed(struct.pack(">BIi", 10, 16 * 2**20, 1))) == []
    with pytest.raises(ProtocolError, match="packet of 16777217 bytes; the limit is 16777216"):
        list(Decoder().feed(struct.pack(">BIi", 10, 16 * 2**20 + 1, 1)))


def test_the_packet_limit_holds_inside_a_run():
    runs = Decoder(max_packet_bytes=3).feed(muxrpc.encode(1, 8, [b"abc", b"abcd"]))
    assert next(runs).packets == [Packet(BodyKind.BINARY, b"abc")]
    with pytest.raises(ProtocolError, match="packet of 4 bytes"):
        next(runs)


@pytest.mark.parametrize("body", [b"", b"abcd"])
def test_a_body_that_would_end_the_connection_is_not_sent(body):
    with pytest.raises(InvalidInputError, match="holds 1 to 3 bytes"):
        muxrpc.encode(1, 8, [b"abc", body], max_packet_bytes=3)


@pytest.mark.parametrize("value", ["\ud800", {"a": [1.5, None]}, 2**70])
def test_json_that_javascript_takes_crosses(value):
    assert Packet(BodyKind.JSON, muxrpc.encode_json(value)).json() == value


@pytest.mark.parametrize(
    "body", [b"{", b"NaN", b'"\xff"', b"[" * 1025 + b"]" * 1025, b"[" * 10**6], ids=len
)
def test_bad_json_is_the_peers_fault(body):
    with pytest.raises(ProtocolError, match=r"not valid JSON|nested too deeply|arrays and objects"):
        Packet(BodyKind.JSON, body).json()


@pytest.mark.parametrize("step", [1000, 70_000])
def test_a_large_packet_is_put_together_from_its_pieces(step):
    bodies = [bytes(range(251)) * 1000, b"next"]
    data, decoder = muxrpc.encode(1, 8, bodies), muxrpc.Decoder()
    runs = [run for at in range(0, len(data), step) for run in decoder.feed(data[at : at + step])]
    assert [packet.body for run in runs for packet in run.packets] == bodies
    assert decoder.unfinished_bytes == 0


def test_json_may_nest_1024_deep():
    assert len(Packet(BodyKind.JSON, b"[" * 1024 + b"]" * 1024).json()) == 1


def test_a_peers_error_becomes_one_short_printable_line():
    body = muxrpc.encode_error("a\n\x1b[2J\ud800" + "x" * 10_000)
    text = str(muxrpc.decode_error("m", Packet(BodyKind.JSON, body)))
    assert text.startswith("the peer answered m with an error: a  [2J x")
    assert len(text) < 400
