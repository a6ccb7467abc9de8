import base64
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import (
    MAIN_NETWORK,
    MAX_ADDRESS_CHARS,
    Address,
    parse_address,
    parse_caps,
    parse_host_port,
)

KEY_BYTES, SEED_BYTES = bytes(range(224, 256)), b"s" * 32
KEY, SEED = base64.b64encode(KEY_BYTES).decode(), base64.b64encode(SEED_BYTES).decode()
PLAIN = f"net:pub.example:8008~shs:{KEY}"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        f'  "{PLAIN}"\r\n',
        f"\ufeff“{PLAIN}”",
        f"net:pub.example:8008~shs:\n  {KEY}",
        f"ws://pub.example:80~shs:{KEY};{PLAIN};net:other:1~shs:{KEY}",
        f"net:pub.example:8008~shs:@{KEY}.ed25519",
        f"pub.example:8008:@{KEY}.ed25519",
    ],
)
def test_every_way_to_write_an_address_gives_the_same_one(text):
    address = parse_address(text)
    assert address == Address("pub.example", 8008, KEY_BYTES)
    assert (str(address), address.id) == (PLAIN, f"@{KEY}.ed25519")


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_host_is_written_without_brackets(host):
    assert str(parse_address(f"net:{host}:8008~shs:{KEY}")) == f"net:::1:8008~shs:{KEY}"


@pytest.mark.parametrize("text", [f"{PLAIN}:{SEED}", f"pub.example:8008:@{KEY}.ed25519~{SEED}"])
def test_a_seed_is_kept_but_never_shown(text):
    address = parse_address(text)
    assert address.seed == SEED_BYTES
    assert str(address) == PLAIN
    assert "sss" not in repr(address)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "is empty"),
        (None, "must be text"),
        (f"@{KEY}.ed25519", "is a feed id"),
        ("pub.example:8008", "lacks net: or the peer's key"),
        ("net:pub.example:8008", "lacks ~shs:"),
        (f"onion:abc.onion:8008~shs:{KEY}", "needs Tor"),
        (f"net:pub.example~shs:{KEY}", "lacks a port"),
        (f"net:pub.example:0~shs:{KEY}", "port '0' is not a number from 1 to 65535"),
        (f"net:pub.example:65536~shs:{KEY}", "port '65536'"),
        (f"net:pub.example:٨~shs:{KEY}", "is not a number"),
        (f"net::8008~shs:{KEY}", "host '' is neither"),
        (f"net:a\x1b[2J:8008~shs:{KEY}", "is neither a name nor an IP address"),
        (f"net:fe80::1%\x1b:8008~shs:{KEY}", "is neither a name nor an IP address"),
        (PLAIN[:-1], "the key in the address is not 32 bytes"),
        (f"{PLAIN}:{SEED[:-2]}", "the seed in the address is not 32 bytes"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause) as refusal:
        parse_address(text)
    assert str(refusal.value).isprintable()
    assert SEED[:20] not in str(refusal.value)


def test_the_length_of_an_address_is_limited():
    assert parse_address(PLAIN.ljust(MAX_ADDRESS_CHARS)).port == 8008
    with pytest.raises(InvalidInputError, match="longer than 4096"):
        parse_address(PLAIN.ljust(MAX_ADDRESS_CHARS + 1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("localhost:65535", ("localhost", 65535)),
        (" '127.0.0.1:0' ", ("127.0.0.1", 0)),
        ("[::1]:9", ("::1", 9)),
        (":9", ("0.0.0.0", 9)),
        ("pub.example", ("pub.example", 8008)),
        ("[::1]", ("::1", 8008)),
        ("fe80::1", ("fe80::1", 8008)),
    ],
)
def test_host_and_port(text, expected):
    assert parse_host_port(text, default_port=8008) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "are empty"),
        ("8008", "has no host"),
        ("localhost", "has no port"),
        ("localhost:http", "port 'http'"),
        ("http://localhost:80", "is neither"),
    ],
)
def test_a_bad_host_and_port_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_host_port(text)


def test_a_network_key_is_32_bytes_of_base64():
    assert parse_caps(' "1KHLiKZvAvjbY1ziZEHMXawbCEIM6qwjCDm3VYRan/s="\n') == MAIN_NETWORK
    with pytest.raises(InvalidInputError, match="the network key is not 32 bytes"):
        parse_caps("c2hvcnQ=")


FRAGMENTS = ["net:", "~shs:", ":", ";", "@", ".ed25519", "~", "[", "]", "::1", "%", "80", "h", KEY]


@given(
    st.lists(st.sampled_from([*FRAGMENTS, *"\0 é²\ud800"]), max_size=4), st.integers(0, len(PLAIN))
)
def test_any_text_is_refused_or_reads_back_the_same(fragments, place):
    text = PLAIN[:place] + "".join(fragments) + PLAIN[place:]
    address = Address("h", 1, KEY_BYTES)
    with contextlib.suppress(InvalidInputError):
        address = parse_address(text)
    assert parse_address(str(address)) == Address(address.host, address.port, address.key)
