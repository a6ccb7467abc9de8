import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.libp2p.multiaddr import MAX_HOST_CHARS, MAX_MULTIADDR_CHARS, Multiaddr
from tests.support.libp2p_wire import ANN_ID, ANN_TEXT, mutations

FULL = f"/ip4/127.0.0.1/tcp/4001/p2p/{ANN_TEXT}"


@pytest.mark.parametrize(
    ("text", "binary"),
    [
        ("/ip4/127.0.0.1/tcp/4001", "047f000001060fa1"),
        ("/ip6/::1/tcp/65535", "29" + "00" * 15 + "0106ffff"),
        ("/dns4/a.example/tcp/1", "3609" + b"a.example".hex() + "060001"),
        (FULL, "047f000001060fa1a50326" + ANN_ID.hex()),
    ],
)
def test_text_and_binary_vectors(text, binary):
    assert Multiaddr.parse(text).encode().hex() == binary
    assert str(Multiaddr.decode(bytes.fromhex(binary))) == text


@pytest.mark.parametrize(
    "pasted",
    [f"\ufeff {FULL}\r\n", f'"{FULL}"', FULL + "/", FULL[1:], FULL.replace("p2p", "ipfs")],
)
def test_pasted_text_reads_like_clean_text(pasted):
    assert Multiaddr.parse(pasted) == Multiaddr.of("127.0.0.1", 4001, ANN_ID)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("127.0.0.1:4001", "must start with"),
        ("/ip4/127.0.0.256/tcp/1", "not a valid ip4"),
        ("/dns/a\nb/tcp/1", "not a valid dns"),
        ("/ip4/127.0.0.1/udp/1/quic-v1", "only /tcp"),
        ("/ip4/127.0.0.1/tcp/65536", "port"),
        ("/ip4/127.0.0.1/tcp/1/ws", "only /p2p"),
        (FULL[:-1], "cut short"),
    ],
)
def test_an_error_names_the_cause_in_one_line(text, cause):
    with pytest.raises(InvalidInputError, match=cause) as error:
        Multiaddr.parse(text)
    assert "\n" not in str(error.value)


def test_the_limits_on_length():
    host = ("a." * MAX_HOST_CHARS)[:MAX_HOST_CHARS]
    assert Multiaddr.parse(f"/dns/{host}/tcp/1".ljust(MAX_MULTIADDR_CHARS)).host == host
    for text in (f"/dns/a{host}/tcp/1", FULL.ljust(MAX_MULTIADDR_CHARS + 1)):
        with pytest.raises(InvalidInputError):
            Multiaddr.parse(text)


def test_other_transports_decode_to_nothing():
    assert Multiaddr.decode(bytes.fromhex("047f00000191020fa1cd03")) is None
    assert Multiaddr.decode(bytes.fromhex("047f000001060fa1dd03")) is None


@given(st.binary() | mutations(Multiaddr.parse(FULL).encode()))
def test_whatever_decodes_survives_a_trip_through_text(data):
    address = Multiaddr.decode(data)
    assert address is None or Multiaddr.parse(str(address)).encode() == data
