"""The addresses of WebSockets, rooms and tunnels, as people paste them."""

import pytest

from ebt_node import InvalidInputError
from ebt_node.netproto.addresses import is_only_room, parse_addresses, tunnels_last
from ebt_node.netproto.ssb import invites
from ebt_node.storage.keys.identity import Identity

ROOM, ANN = (Identity.from_seed(bytes([n]) * 32).id for n in (1, 2))
AT_ROOM, AT_ANN = (f"~shs:{one[1:45]}" for one in (ROOM, ANN))
OPEN = ":SSB+Room+PSK3TLYC2T86EHQCUHBUHASCASE18JBV24="
NET, TUNNEL = f"net:room.example:8008{AT_ROOM}", f"tunnel:{ROOM}:{ANN}{AT_ANN}"


@pytest.mark.parametrize(
    "text",
    [
        f"ws://a.example{AT_ANN}",
        f"ws://a.example:443{AT_ANN}",
        f"wss://a.example/ssb?x=1{AT_ANN}",
        f"wss://[::1]:8989{AT_ANN}",
        TUNNEL,
        f"{NET}~{TUNNEL}",
        f"public:wss://room.example{AT_ROOM}~{TUNNEL}",
        f"{NET}{OPEN}",
        f"public:{NET}{OPEN}",
    ],
)
def test_each_form_is_written_as_it_was_read(text):
    for pasted in (text, f" “{text}”\r\n", f"{text[:30]}\n  {text[30:]}"):
        assert [str(one) for one in parse_addresses(pasted)] == [text]


def test_a_websockets_port_is_left_out_if_it_is_the_usual_one():
    for given, port in (("WS://a.example:80/", 80), ("wss://a.example:443", 443)):
        (address,) = parse_addresses(given + AT_ANN)
        assert address.port == port and str(address.url).endswith("//a.example")


def test_what_other_programs_add_to_an_address_is_passed_over():
    older = f"tunnel:{ROOM}:{ANN}:0{AT_ANN}"
    assert [str(one) for one in parse_addresses(f"ws://a.example~noauth;{older}")] == [TUNNEL]


def test_an_open_invite_with_several_addresses_is_only_a_room_at_each():
    addresses = parse_addresses(f"{NET};ws://room.example{AT_ROOM}{OPEN}")
    assert len(addresses) == 2 and is_only_room(addresses)


def test_tunnels_come_last():
    tunnel, *direct = parse_addresses(f"{TUNNEL};ws://a.example{AT_ANN};net:a.example:1{AT_ANN}")
    assert tunnels_last((tunnel, *direct)) == (*direct, tunnel)


def test_a_pubs_invite_may_be_for_a_websocket():
    (address,), seed = invites.parse_code(f"wss://a.example{AT_ANN}:{'A' * 43}=")
    assert (str(address), seed) == (f"wss://a.example{AT_ANN}", bytes(32))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ws://a.example", "lacks ~shs:"),
        (f"ws://{AT_ANN}", "has the form"),
        (f"ws://a.example:0{AT_ANN}", "port"),
        (f"ws://user@a.example{AT_ANN}", "neither a name nor"),
        (f'ws://a.example/"x{AT_ANN}', "%XX"),
        (f"ws://a.example{AT_ANN}:{'A' * 43}=", "that is an invite"),
        (f"tunnel:{ROOM}:{ANN}", "not whole"),
        (f"tunnel:{ANN}{AT_ANN}", "not whole"),
        (f"tunnel:{ROOM[:20]}:{ANN}{AT_ANN}", "not 32 bytes"),
        (f"tunnel:{ROOM}:{ANN}{AT_ROOM}", "not that of the tunnel's target"),
        (f"tunnel:{ROOM}:{ROOM}{AT_ROOM}", "its own room"),
        (f"net:a.example:1{AT_ANN}~{TUNNEL}", "not that of the tunnel's room"),
        (f"{TUNNEL}~{TUNNEL}", "through another tunnel"),
        (f"{NET};{TUNNEL}", "different peers"),
        ("https://room.example/join?token=secret", "that is an invite"),
        ("https://ann.room.example", "if it is an alias"),
    ],
)
def test_a_faulty_one_is_refused_with_the_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause) as caught:
        parse_addresses(text)
    assert "secret" not in str(caught.value).replace("is a secret", "")
