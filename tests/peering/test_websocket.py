"""SSB over WebSocket, with and without TLS. tests/rooms has it against JavaScript."""

import asyncio
import datetime
import io
from contextlib import asynccontextmanager

import aiohttp
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from nacl.signing import SigningKey

from ebt_node import InvalidInputError, NetworkError
from ebt_node.netproto import websocket
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.netproto.ssb.address import MAIN_NETWORK
from ebt_node.netproto.ssb.handshake import ClientHandshake
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.node import reload, services_of
from tests.support.nodes import collect, eventually, holds, is_connected, post

WS = {"listen": None, "ws": "127.0.0.1:0"}


def write_certificate(path):
    """One for localhost that signs itself, with its key in the same file."""
    key, today = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, path.name)])
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, today - day, today + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return str(path)


@pytest.fixture
def wss(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", file := write_certificate(tmp_path / "site.pem"))
    return WS | {"external": "localhost", "settings": {"ws_certificate": file}}


def port_of(node):
    return parse_addresses(node.ws_address)[0].port


@asynccontextmanager
async def browser(node):
    """Another library's WebSocket, on which the secret handshake is done in messages of 7 bytes."""
    key = parse_addresses(node.ws_address)[0].key
    handshake = ClientHandshake(SigningKey(b"b" * 32), MAIN_NETWORK, b"e" * 32, key)
    url = f"ws://127.0.0.1:{port_of(node)}/any/path"
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(url, origin="https://app.example") as ws,
    ):
        data = handshake.start()
        while data:
            for start in range(0, len(data), 7):
                await ws.ping()
                await ws.send_bytes(data[start : start + 7])
            data = handshake.receive((await ws.receive_bytes())[: handshake.expected])
        assert handshake.session is not None
        yield ws


@pytest.mark.parametrize("scheme", ["ws", "wss"])
async def test_feeds_logs_files_and_topics_cross_it(nodes, wss, scheme):
    ann = await nodes.start(**(wss if scheme == "wss" else WS))
    bob = await nodes.start(listen=None, logs="*")
    assert ann.address == ann.ws_address and ann.address.startswith(f"{scheme}://")
    picture = bytes(range(256)) * 16_000
    await ann.append("sensor", 1, attach=[("picture", io.BytesIO(picture))], public=True)
    assert (await bob.use_invite(await ann.create_invite())).address == ann.ws_address
    await bob.sync(ann.address)
    (entry,) = await collect(bob.read(ann.id, log="sensor"))
    assert await bob.get_blob(entry.attachments[0].id, timeout=0) == picture
    await holds(ann, bob.id, 1)
    async with ann.subscribe("chat") as chat:
        await bob.broadcast("chat", "hello", min_peers=1)
        assert (await anext(chat)).data == b"hello"
    link = services_of(ann).manager.peers[bob.id].connection
    await bob.disconnect(ann.id)
    await link.wait_closed()
    assert link.error is None


async def test_it_is_dialled_again_after_a_restart_and_the_gater_holds_on_it(nodes):
    ann, bob = await nodes.start("ann", **WS), await nodes.start(listen=None)
    await bob.request(ann.id)
    await bob.connect(ann.ws_address)
    place = f"127.0.0.1:{port_of(ann)}"
    await nodes.stop(ann)
    ann = await nodes.start("ann", ws=place)
    await ann.publish(post())
    await holds(bob, ann.id, 1)
    await ann.block(bob.id)
    await eventually(lambda: not is_connected(bob, ann))
    with pytest.raises(NetworkError, match="refuses us"):
        await bob.sync(ann.ws_address)
    with pytest.raises(InvalidInputError, match="own address"):
        await ann.sync(ann.ws_address)


async def test_all_that_is_queued_arrives_before_the_goodbye_though_the_peer_still_talks(nodes):
    ann, bob = await nodes.start(**WS), await nodes.start(listen=None)
    await bob.connect(ann.ws_address)
    at_ann, at_bob = services_of(ann).manager.peers[bob.id], services_of(bob).manager.peers[ann.id]

    async def answer_each(stream, _):
        while await stream.receive():
            stream.send_json("go on")

    at_ann.streams["chatter"] = answer_each
    at_bob.connection.open("chatter").send([bytes(1 << 16)] * 200, BodyKind.BINARY)
    await bob.disconnect(ann.id)
    await at_ann.connection.wait_closed()
    assert at_ann.connection.error is None and at_ann.connection.bytes_in > 200 << 16


async def test_a_page_may_connect_and_does_not_pass_for_a_program_on_this_machine(nodes):
    ann = await nodes.start(**WS)
    async with browser(ann):
        (peer,) = (await eventually(lambda: services_of(ann).manager.peers)).values()
        assert peer.connection.remote_host == ""


async def test_a_message_over_the_limit_ends_the_connection(nodes):
    ann = await nodes.start(**WS)
    async with browser(ann) as ws:
        (peer,) = (await eventually(lambda: services_of(ann).manager.peers)).values()
        sending = asyncio.ensure_future(ws.send_bytes(bytes(websocket.MAX_MESSAGE_BYTES + 1)))
        await peer.connection.wait_closed()
        await asyncio.gather(sending, return_exceptions=True)
    assert "exceeds limit" in str(peer.connection.error)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"HTTP/1.1 426"),
        (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n\xff\xff\xff\xff", b""),
        (b"\x16\x03\x01 no HTTP\r\n\r\n", b""),
        (b"GET / HTTP/1.1\r\n", b""),
    ],
)
async def test_what_is_no_websocket_is_hung_up_on(nodes, sent, answer):
    ann = await nodes.start(**WS, settings={"limits": {"handshake_seconds": 0.2}})
    reader, writer = await asyncio.open_connection("127.0.0.1", port_of(ann))
    writer.write(sent)
    assert (await reader.read()).startswith(answer)
    writer.close()


async def test_sockets_that_never_finish_tls_make_way_for_one_that_does(nodes, wss):
    wss["settings"]["limits"] = {"max_handshakes": 2}
    ann = await nodes.start(**wss)
    idle = [await asyncio.open_connection("127.0.0.1", port_of(ann)) for _ in range(4)]
    assert [await reader.read() for reader, _ in idle[:2]] == [b"", b""]
    assert (await (await nodes.start()).connect(ann.ws_address)).connected
    for _, writer in idle:
        writer.close()


async def test_a_dial_that_fails_says_why(nodes, wss, tmp_path):
    secure, plain = await nodes.start(**wss), await nodes.start(ws="127.0.0.1:0")
    bob = await nodes.start(settings={"limits": {"handshake_seconds": 2}})
    for address, cause in {
        secure.ws_address.replace("localhost", "127.0.0.1"): "certificate is not trusted",
        secure.ws_address.replace("wss:", "ws:"): "ws:// or wss://",
        plain.address.replace("net:", "ws://"): "opened no WebSocket",
        plain.address.replace("net:", "wss://"): "cannot connect to wss://",
    }.items():
        with pytest.raises(NetworkError, match=cause):
            await bob.sync(address)


async def test_a_renewed_certificate_is_taken_at_a_reload(nodes, wss, tmp_path):
    ann = await nodes.start(**wss)
    write_certificate(tmp_path / "site.pem")
    bob = await nodes.start()
    with pytest.raises(NetworkError, match="not trusted"):
        await bob.sync(ann.ws_address)
    await reload(ann, services_of(ann).present_config())
    await bob.sync(ann.ws_address)


async def test_faulty_settings_are_refused_by_name(nodes, tmp_path):
    (tmp_path / "text.pem").write_text("no certificate")
    for settings, cause in (
        ({"ws_certificate": str(tmp_path / "none.pem")}, "none.pem: No such file"),
        ({"ws_certificate": str(tmp_path / "text.pem")}, "no PEM certificate"),
        ({"ws_key": "key.pem"}, "needs ws_certificate"),
        ({"ws_external": "https://a.example"}, "in the setting ws_external"),
    ):
        with pytest.raises((NetworkError, InvalidInputError), match=cause):
            await nodes.start(**WS, settings=settings)
    ann = await nodes.start(**WS, settings={"ws_external": "wss://a.example/ssb"})
    assert ann.ws_address == f"wss://a.example/ssb~shs:{ann.id[1:45]}"
