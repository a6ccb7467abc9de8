"""The parsers of what peers send. Where a cipher would stop the fuzzer, its input is sealed too."""

import asyncio
import json
import struct
from unittest.mock import Mock
from urllib.parse import urlencode

import msgpack
from nacl.secret import SecretBox

from ebt_node.netproto import pubsub
from ebt_node.netproto.addresses import parse_addresses, parse_one
from ebt_node.netproto.ebt.classic import ClassicCodec, check_arguments
from ebt_node.netproto.ebt.frames import Digest, Level, Note, Notes, Probe, Run
from ebt_node.netproto.ebt.native import NativeCodec
from ebt_node.netproto.episub.codec import decode_frame, encode_frame
from ebt_node.netproto.libp2p import identify, keys, multistream, noise, protobuf, rpc, yamux
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.signing import Policy, Signer, Verifier
from ebt_node.netproto.libp2p.upgrade import Upgrade
from ebt_node.netproto.ssb import (
    address,
    blobs,
    history,
    invites,
    lan,
    muxrpc,
    room_http,
    room_links,
    rooms,
    tunnel,
)
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.handshake import ClientHandshake, ServerHandshake
from ebt_node.netproto.ssb.room_address import RoomAddress
from ebt_node.netproto.websocket import READ_BYTES, WebSocket
from ebt_node.node.invites import codes
from ebt_node.node.replication import fork_detection
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids
from tests.episub.test_codec import EXAMPLES
from tests.fuzz.storage_targets import BLOB, BLOCKS, POSTS
from tests.fuzz.target import each, however_split, target, text
from tests.support.signed import ANN, BOB, SENSOR
from tests.support.ssb_wire import hello, pieces

KEY, NONCE = b"k" * 32, bytes(24)
PLACE = Address("127.0.0.1", 8008, ANN.public_key)
ANNOUNCEMENTS = dict(lan.encode(PLACE, ANN.signing_key, MAIN_NETWORK))
NATIVE = NativeCodec(ids.is_feed_key)
FRAMES = [
    Notes({ANN.id: Note(5, True, b"12345678"), SENSOR: None}),
    Run(SENSOR, 1, 1, BLOCKS[:1]),
    Digest(3, (1, 2)),
    Probe(1),
    Level(1),
]
PEER_ID = keys.peer_id_from_ed25519(ANN.public_key)
MULTIADDR = Multiaddr.of("::1", 4001, PEER_ID)
RECORD = identify.seal_record(ANN.signing_key, [MULTIADDR], 1)
MESSAGE = Signer(ANN.signing_key, 1).sign("chat", b"hi")
CONTROL = pubsub.Control(
    [pubsub.IHave("chat", [b"a"])],
    [pubsub.IWant([b"b"])],
    [pubsub.Graft("chat")],
    [pubsub.Prune("chat", [pubsub.PeerInfo(PEER_ID, RECORD)], 60)],
    [pubsub.IDontWant([b"c"])],
)
HEADER = protobuf.prefixed(b"/multistream/1.0.0\n")


def _shakers():
    return (
        ClientHandshake(ANN.signing_key, MAIN_NETWORK, b"c" * 32, BOB.public_key),
        ServerHandshake(BOB.signing_key, MAIN_NETWORK, b"s" * 32, lambda _: True),
    )


def _transcripts():
    """All that the client hears, and all that the server does."""
    client, server = _shakers()
    hello = client.start()
    answer = server.receive(hello)
    proof = client.receive(answer)
    return answer + server.receive(proof), hello + proof


def _yamux(kind, flags, stream, length):
    return struct.pack(">BBHII", 0, kind, flags, stream, length)


@target(
    "typed",
    str(PLACE),
    f"ws://a.example:1~shs:x;net:[fe80::1%eth0]:8008~shs:{ANN.id[1:45]}",
    "[::1]:80",
    ids.to_base64(MAIN_NETWORK),
)
def ssb_address(data):
    each(text(data), address.parse_address, address.parse_host_port, address.parse_caps)


@target("typed", invites.format_code(PLACE, KEY), BLOB, f"ssb:blob/classic/{'A' * 43}=")
def invite_or_blob_id(data):
    each(text(data), invites.parse_code, blobs.parse_blob_id)


CODE = codes.format_code([PLACE], KEY, codes.Terms(KEY, True, (ANN.id,), ("commands",)))


@target(
    "logs",
    CODE,
    msgpack.packb([KEY, ["net:a.example:1~shs:^"], True, [KEY], ["commands"], KEY, KEY]),
)
def private_invite(data):
    """The checksum would keep the fuzzer from the body, so that is also given bare."""
    each(text(data), codes.parse)
    codes.read_body(data)


TUNNEL = f"tunnel:{ANN.id}:{BOB.id}~shs:{BOB.id[1:45]}"
ALIAS = {"alias": "a", "userId": BOB.id, "roomId": PLACE.id, "multiserverAddress": str(PLACE)}
ALIAS["signature"] = "A" * 86


@target(
    "rooms",
    f"public:wss://[::1]:1/a~shs:{ANN.id[1:45]}~{TUNNEL};{TUNNEL}",
    str(RoomAddress(PLACE)),
    f"ssb:experimental?action=consume-alias&{urlencode(ALIAS)}",
    "https://a.example/join?token=a",
)
def room_address_or_link(data):
    """An address that is taken is stored as text, so that text must give the same again."""
    if (link := room_links.parse_link(text(data))) is not None:
        each(link.url or "", room_http.parse_url)
        room_links.read_alias(link.fields)
    for one in parse_addresses(text(data)):
        assert parse_one(str(one)) == one


@target("rooms", json.dumps([ANN.id]), json.dumps({"type": "left", "id": ANN.id, "credit": 1}))
def room_news(data):
    news = muxrpc.Packet(muxrpc.BodyKind.JSON, data).json()
    assert tunnel.credit_in(news) >= 0
    assert all(map(ids.is_feed_id, rooms.apply_news({BOB.id}, news, ids.is_feed_id)))


UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


@target("rooms", UPGRADE + b"\x82\x82\0\0\0\0hi\x89\x80\0\0\0\0\x88\x80\0\0\0\0")
def websocket_server(data):
    socket, websocket = Mock(), WebSocket.server(asyncio.Protocol())
    socket.is_closing = lambda: socket.close.called or socket.abort.called
    websocket.connection_made(socket)
    for piece in filter(None, pieces(data[:READ_BYTES], data[-2:])):
        if not socket.is_closing():
            websocket.get_buffer(-1)[: len(piece)] = piece
            websocket.buffer_updated(len(piece))
    websocket.write(b"an answer")
    websocket.write_eof()


@target("typed", str(MULTIADDR), "/dns4/a.example/tcp/1", keys.format_peer_id(PEER_ID))
def multiaddr_or_peer_id(data):
    each(text(data), keys.parse_peer_id)
    parsed = Multiaddr.parse(text(data))
    assert Multiaddr.parse(str(parsed)) == parsed
    parsed.encode()


@target("ssb", *ANNOUNCEMENTS.values(), json.dumps({"address": str(PLACE)}))
def lan_datagram(data):
    for port in ANNOUNCEMENTS:
        lan.decode(port, data, MAIN_NETWORK)
    boxed = SecretBox(MAIN_NETWORK).encrypt(data, MAIN_NETWORK[:24]).ciphertext
    lan.decode(lan.SIGNED_PORT, boxed + bytes(64), MAIN_NETWORK)


@target("ssb", *_transcripts())
def secret_handshake(data):
    def hear(side):
        side.start()
        rest = data
        while 0 < (size := side.expected) <= len(rest):
            side.receive(rest[:size])
            rest = rest[size:]

    def hear_from_a_member(side):
        """Anyone on the network can vouch for any 32 bytes as its key."""
        side.start()
        side.receive(hello(data[:32].ljust(32, b"\0")))

    for listen in (hear, hear_from_a_member):
        for side in _shakers():
            each(side, listen)


@target("ssb", Boxer(KEY, NONCE).seal(b"hello"), Boxer(KEY, NONCE).goodbye(), b"\0\1" + bytes(40))
def box_stream(data):
    def read(chunks):
        unboxer = Unboxer(KEY, NONCE)
        return [body for chunk in chunks for body in unboxer.feed(chunk)], unboxer.ended

    however_split(read, data)
    however_split(read, SecretBox(KEY).encrypt(data[:18], NONCE).ciphertext + data[18:])


@target(
    "ssb",
    muxrpc.encode(1, 10, [muxrpc.encode_request("a.b", [{"c": 1}], "duplex"), b"[]"]),
    muxrpc.encode(-1, 14, [muxrpc.encode_error("no")]) + muxrpc.encode(2, 1, [b"x"]) + bytes(9),
)
def muxrpc_stream(data):
    def read(chunks):
        decoder = muxrpc.Decoder(1000)
        runs = [run for chunk in chunks for run in decoder.feed(chunk)]
        return [(run.number, run.flags, packet) for run in runs for packet in run.packets]

    however_split(read, data)
    for _, _, packet in read([data]):
        each(packet, muxrpc.decode_request, muxrpc.decode_result)
        assert str(muxrpc.decode_error("call", packet)).isprintable()


@target(
    "ssb",
    json.dumps([{"id": ANN.id, "seq": 1.0, "limit": 1e300, "live": True, "version": 3}]),
    json.dumps([{"key": BLOB, "size": 1, "max": 2, "start": 0, "end": 1}, {BLOB: -1}]),
)
def call_arguments(data):
    arguments = muxrpc.Packet(muxrpc.BodyKind.JSON, data).json()
    if isinstance(arguments, list):
        each(arguments, check_arguments, history.decode_request)
        each(arguments, lambda given: blobs.decode_request(given, sliced=True))
        for argument in arguments:
            blobs.decode_wants(argument)


@target("ssb", b"\n".join(POSTS), json.dumps({ANN.id: 4, BOB.id: -1}), '{"clock":{"a":1}}')
def classic_ebt(data):
    ClassicCodec(ids.is_feed_id, classic.peek).decode(data.split(b"\n"))


@target("ssb", *(NATIVE.encode(frame)[0] for frame in FRAMES), b"\x91\xc4\x01x")
def native_ebt(data):
    each(data, fork_detection.unpack_answer)
    for frame in NATIVE.decode([data]):
        assert NATIVE.decode(NATIVE.encode(frame)) == [frame]


@target("topics", *(encode_frame(frame)[0] for frame in EXAMPLES))
def episub_frame(data):
    if (frame := decode_frame(data)) is not None:
        encode_frame(frame)


@target("topics", rpc.encode_rpc(pubsub.Rpc([pubsub.Subscription("chat")], [MESSAGE], CONTROL)))
def pubsub_rpc(data):
    rpc.encode_rpc(rpc.decode_rpc(data))


@target("topics", rpc.encode_message(MESSAGE))
def topic_message(data):
    message = rpc.decode_message(data)
    each(message, *pubsub.MESSAGE_IDS.values(), *(Verifier(policy).verify for policy in Policy))


@target("topics", protobuf.prefixed(b"\x08\x96\x01\x12\x01x\x1d1234\x2112345678") * 2)
def protobuf_frames(data):
    def read(chunks):
        reader, frames = protobuf.FrameReader("a frame", 100), []
        for chunk in chunks:
            reader.feed(chunk)
            frames += iter(reader.next_frame, None)
        return frames

    however_split(read, data)
    for fields in map(protobuf.Fields, read([data])):
        each(1, fields.repeated, fields.last, fields.integer)


@target("topics", MULTIADDR.encode(), Multiaddr.of("a.example", 1).encode())
def binary_multiaddr(data):
    if (decoded := Multiaddr.decode(data)) is not None:
        assert Multiaddr.decode(decoded.encode()) == decoded
        str(decoded).encode()


@target("topics", HEADER + protobuf.prefixed(b"/other\n") + protobuf.prefixed(b"/noise\n") + b"x")
def multistream_select(data):
    def read(chunks):
        negotiation = multistream.Negotiation(["/noise", "/b"], opener=len(data) % 2 == 0)
        said, chunks = negotiation.greeting(), iter(chunks)
        while negotiation.agreed is None and (chunk := next(chunks, None)):
            said += negotiation.receive(chunk)
        return said, negotiation.agreed and negotiation.rest() + b"".join(chunks)

    however_split(read, data)


@target("topics", HEADER, HEADER + b"\x07/noise\n\0\x20" + KEY + b"\0\x60" + KEY * 3)
def upgrade(data):
    each(data, noise.Records(KEY, KEY).open)
    side = Upgrade(ANN.signing_key, dialled=len(data) % 2 == 0)
    side.greeting()
    side.receive(data)


@target("topics", noise.encode_proof(ANN.signing_key, KEY), b"\x22\x02\x12\x00")
def noise_payload(data):
    # A later field replaces an earlier one.
    noise.check_proof(noise.encode_proof(ANN.signing_key, KEY) + data, KEY)


@target(
    "topics",
    _yamux(0, 1, 1, 2) + b"hi" + _yamux(1, 4, 1, 9) + _yamux(2, 1, 0, 7) + _yamux(3, 0, 0, 0),
    _yamux(1, 1, 3, 0) + _yamux(1, 2, 2, 5) + _yamux(0, 8, 3, 0),
)
def yamux_frames(data):
    def read(chunks):
        muxer = yamux.Muxer(dialled=False, max_streams=2, on_fault=len)
        streams = [muxer.open()]
        streams[0].write(b"ours")
        for chunk in chunks:
            streams += muxer.receive(chunk)
        muxer.take_output()
        return [(stream.read(), stream.ended) for stream in streams], muxer.gone_away

    however_split(read, data)


@target(
    "topics", RECORD, identify.encode_identify(ANN.signing_key, ["/a"], [MULTIADDR], MULTIADDR, 1)
)
def identify_answer(data):
    each(data, identify.open_record)
    identify.decode_identify(data, PEER_ID)


@target(
    "topics",
    keys.encode_ed25519_key(ANN.public_key),
    PEER_ID,
    bytes.fromhex("080212210279be667ef9dcbbac55a06295ce870b07029bfcdb2dce28d959f2815b16f81798"),
)
def public_key(data):
    if keys.is_peer_id(data):
        each(data, keys.key_name, keys.inline_key, keys.ed25519_from_peer_id)
    keys.decode_public_key(data).verifies(data[-64:], b"signed")
