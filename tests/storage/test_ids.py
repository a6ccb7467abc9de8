import base64
from urllib.parse import quote

import pytest

from ebt_node.errors import InvalidInputError
from ebt_node.storage.keys import ids

KEY = b"\xfb\xff" * 16  # Its base64 holds both + and /.
FEED = ids.feed_id(KEY)
URL_SAFE = base64.urlsafe_b64encode(KEY).decode()


@pytest.mark.parametrize(
    "pasted",
    [
        FEED,
        f' "{FEED}"\r\n',
        f"“{FEED}”",
        f"<{FEED}>",
        f"\ufeff'{FEED}'\u00a0",
        f"ssb:feed/classic/{URL_SAFE}",
        f"ssb:feed/classic/{URL_SAFE[:-1]}",
        f"ssb:feed/ed25519/{quote(FEED[1:45], safe='')}",
    ],
)
def test_a_pasted_feed_id_becomes_canonical(pasted):
    assert ids.parse_feed_id(pasted) == FEED
    assert ids.public_key(FEED) == KEY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FEED[1:], "start with @"),
        (FEED[:-1], "end with .ed25519"),
        ("@abc=.ed25519", "32 bytes"),
        (FEED[:43] + "9=.ed25519", "canonical"),
        (None, "not text"),
        ("\x1b[2J" * 1000, "start with @"),
    ],
)
def test_a_malformed_feed_id_is_refused_in_one_short_line(text, cause):
    with pytest.raises(InvalidInputError, match=cause) as refusal:
        ids.parse_feed_id(text)
    assert str(refusal.value).isprintable() and len(str(refusal.value)) < 200
    assert not ids.is_feed_id(text) and not ids.is_feed_key(text)


def test_the_strict_checks_allow_no_trailing_text():
    assert not ids.is_feed_id(FEED + "\n")
    assert not ids.is_feed_key(FEED + "\n")
    assert not ids.is_feed_key(FEED + "name")


def test_message_ids_round_trip():
    assert ids.parse_message_id(f" {ids.message_id(KEY)} ") == KEY
    assert ids.parse_message_id(f"ssb:message/classic/{URL_SAFE}") == KEY
    with pytest.raises(InvalidInputError, match="not a message id"):
        ids.parse_message_id(FEED)


@pytest.mark.parametrize("name", ["a", "rooms/general", "é" * (ids.MAX_LOG_NAME_BYTES // 2)])
def test_a_log_key_splits_back_despite_slashes(name):
    key = ids.log_key(FEED, name)
    assert ids.split_key(key) == (FEED, name)
    assert ids.author_of(key) == FEED
    assert ids.is_log(key) and ids.is_feed_key(key)
    assert ids.split_key(FEED) == (FEED, None) and not ids.is_log(FEED)


@pytest.mark.parametrize("name", ["", "a\nb", "\x9b", "\ud800", "é" * 64 + "x"])
def test_a_bad_log_name_is_refused(name):
    with pytest.raises(InvalidInputError, match="log name"):
        ids.log_key(FEED, name)
    assert not ids.is_feed_key(f"{FEED}/{name}")
