import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import classic, records
from ebt_node.storage.formats.classic import CLASSIC
from ebt_node.storage.formats.messages import Message
from ebt_node.storage.formats.registry import decode
from ebt_node.storage.keys import ids
from tests.support.public_data import public_file
from tests.support.signed import ANN, BOB, in_node, posts, signed_anyway

RECORDS = posts(5)
BODIES = [record.body for record in RECORDS]


def verdict(case):
    """The id of a case's message, or None if it is invalid."""
    key, state = case["hmacKey"], case["state"]
    try:
        signing_key = None if key is None else base64.b64decode(key, validate=True)
    except (TypeError, ValueError):
        return None
    head = (state["sequence"], ids.parse_message_id(state["id"])) if state else (0, None)
    try:
        record = classic.check_one(json.dumps(case["message"]).encode(), signing_key)
        records.check_follows(record, *head)
    except InvalidMessageError:
        return None
    return ids.message_id(record.id)


def test_every_verdict_of_the_validation_dataset_agrees():
    cases = json.loads(public_file("ssb-validation-dataset.json").read_bytes())
    assert len(cases) == 126
    assert list(map(verdict, cases)) == [case["id"] if case["valid"] else None for case in cases]


def test_a_run_verifies_wherever_it_starts():
    assert CLASSIC.check(ANN.id, BODIES) == (RECORDS, None)
    assert CLASSIC.check(ANN.id, BODIES[2:]) == (RECORDS[2:], None)
    assert CLASSIC.check(ANN.id, []) == ([], None)


def test_a_relays_padding_is_dropped():
    padded = json.dumps(json.loads(BODIES[0]), indent=9).replace("hello", r"\u0068ello").encode()
    assert CLASSIC.check(ANN.id, [padded]).records == RECORDS[:1]
    assert CLASSIC.is_signed(BODIES[0].ljust(classic.MAX_BODY_BYTES))
    assert not CLASSIC.is_signed(BODIES[0].ljust(classic.MAX_BODY_BYTES + 1))


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        (BODIES[2].replace(b"hello", b"jello"), "signature of message 3"),
        (BODIES[3], "expected sequence 3"),
        (BODIES[1], "expected sequence 3"),
        (posts(3, text="fork")[2].body, "does not name the one before"),
        (posts(3, BOB)[2].body, "author"),
        (BODIES[2][:-5], "not JSON"),
        (b"[]", "fields"),
    ],
    ids=range(7),
)
def test_a_bad_message_leaves_those_before_it(third, cause):
    records, error = CLASSIC.check(ANN.id, [*BODIES[:2], third, *BODIES[3:]])
    assert records == RECORDS[:2]
    assert isinstance(error, InvalidMessageError) and cause in str(error)


def test_a_forgery_that_shares_an_id_is_refused():
    forged = BODIES[1].replace(b"hello", "\u0168ello".encode())  # Its low byte is that of "h".
    assert CLASSIC.parse(forged).id == RECORDS[1].id
    assert not CLASSIC.is_signed(forged)
    assert CLASSIC.check(ANN.id, [BODIES[0], forged, *BODIES[2:]]).records == RECORDS[:1]


def test_a_second_spelling_of_a_signature_is_refused():
    at = BODIES[0].index(b"==.sig") - 1
    respelled = BODIES[0][:at] + bytes([BODIES[0][at] + 1]) + BODIES[0][at + 1 :]
    with pytest.raises(InvalidMessageError, match="base64"):
        classic.check_one(respelled)


@pytest.mark.parametrize(
    "fields",
    [
        {"sequence": 0},
        {"sequence": True},
        {"sequence": 2},
        {"sequence": 2**53, "previous": ids.message_id(bytes(32))},
        {"previous": ids.message_id(bytes(32))},
        {"timestamp": "1"},
        {"hash": "blake2"},
        {"content": "aab.box"},
        {"content": {"type": "x" * 53}},
        {"extra": 1},
    ],
    ids=str,
)
def test_a_signature_does_not_excuse_a_malformed_message(fields):
    assert CLASSIC.is_signed(signed_anyway())
    assert not CLASSIC.is_signed(signed_anyway(**fields))


@pytest.mark.parametrize(("character", "units"), [("x", 1), ("€", 1), ("🌱", 2)])
def test_the_size_limit_counts_utf16_units(character, units):
    empty = signed_anyway(content={"type": "post", "text": ""})
    room = classic.MAX_MESSAGE_LENGTH - len(canonical.pretty(canonical.loads(empty)))
    text = character * (room // units) + "x" * (room % units)
    assert CLASSIC.is_signed(classic.create(ANN, None, 1, {"type": "post", "text": text}, 1).body)
    too_long = {"type": "post", "text": text + "x"}
    with pytest.raises(InvalidInputError, match=r"8193 characters.*8192"):
        classic.create(ANN, None, 1, too_long, 1)
    assert "8192" in str(CLASSIC.check(ANN.id, [signed_anyway(content=too_long)]).error)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"text": "hi"}, '"type"'),
        ({"type": "ab"}, "3 to 52"),
        ("hello", "must be an object"),
        ("aGk=.box3", "must be an object"),
        ({"type": "post", "n": float("nan")}, "NaN"),
        ({"type": "post", "raw": b""}, "bytes"),
        ({"type": "post", "list": ["\ud800"]}, "lone surrogate"),
        ({"type": "post", "a": [{"__proto__": 1}]}, "__proto__"),
        ({"type": "post", "id": 2**53 + 1}, "would round"),
    ],
)
def test_content_that_peers_would_refuse_or_damage_is_not_signed(content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        classic.create(ANN, None, 1, content, 1)


def test_others_may_sign_what_we_would_not():
    body = signed_anyway(content={"type": "post", "__proto__": "\ud800"})
    assert classic.check_one(body).body == body
    assert classic.peek(body) == (ANN.id, 1)


def test_peek_tells_messages_from_notes():
    assert classic.peek(BODIES[2]) == (ANN.id, 3)
    assert classic.peek(BODIES[2].replace(b'"sequence":3', b'"sequence":3.0')) == (ANN.id, 3)
    assert classic.peek(signed_anyway(content="x" * 100_000)) == (ANN.id, 1)
    for packet in (b"", b"true", b"\xff", b"[" * 5000, json.dumps({ANN.id: 2}).encode()):
        assert classic.peek(packet) is None


@given(st.sampled_from(list(json.loads(BODIES[1]))), st.sampled_from([None, [], {}, 1.5, "", True]))
def test_a_field_of_any_type_gives_our_error(name, value):
    body = json.dumps(json.loads(BODIES[1]) | {name: value}).encode()
    records, error = CLASSIC.check(ANN.id, [body])
    assert not records and isinstance(error, InvalidMessageError)
    assert not CLASSIC.is_signed(body)


def test_a_message_round_trips_through_its_json_form():
    (message,) = decode(ANN.id, BODIES[1], 77)
    key = ids.message_id(RECORDS[1].id)
    assert (message.author, message.sequence, message.timestamp) == (ANN.id, 2, 1002)
    assert message.content == {"type": "post", "text": "hello 2"}
    assert message.to_json() == {"key": key, "value": json.loads(BODIES[1]), "timestamp": 77}
    assert {Message.from_json(message.to_json())} == {message}
    with pytest.raises(InvalidInputError):
        Message.from_json({"value": None})


@pytest.mark.interop
def test_ssb_validate_accepts_our_messages_with_our_ids():
    extras = ["é🌱\f\u2028", 1e21, 1e-7, 2.0, 2**60, {"b": 1, "2": 2}, (1, ())]
    records = [classic.create(ANN, None, 1, {"type": "test", "x": x}, 1) for x in extras]
    theirs = in_node(
        "text => { const v = require('ssb-validate');"
        "return v.append(v.initial(), null, JSON.parse(text)).queue[0].key }",
        [record.body.decode() for record in records],
    )
    assert theirs == [ids.message_id(record.id) for record in records]


def test_content_that_changes_while_it_is_signed_is_stored_as_it_was_signed(monkeypatch):
    """Signing runs on SQLite's thread, while the app's own code goes on."""
    content, sign = {"type": "post", "text": "before"}, type(ANN).sign
    monkeypatch.setattr(
        type(ANN), "sign", lambda self, data: content.update(text="after") or sign(self, data)
    )
    record = classic.create(ANN, None, 1, content, 1000)
    assert CLASSIC.is_signed(record.body)
    assert record.content["text"] == "before"
