"""Which feeds a name or a short id stands for."""

from contextlib import closing

import pytest

from ebt_node.storage.db import database
from ebt_node.storage.feeds import lookup


def feed(start):
    return f"@{start.ljust(43, 'A')}=.ed25519"


ME, ANN, SLASHED, EVE = map(feed, ["Mine", "10CzibMf", "Sl4s/hed", "Evi1"])


@pytest.fixture
def db():
    with closing(database.open_writer(None)) as db:
        db.execute("INSERT INTO meta VALUES ('owner', ?)", (ME,))
        for key, name in [(ME, "Self"), (ANN, " Annabel Lee "), (SLASHED, "AC/DC")]:
            add(db, key, name)
        yield db


def add(db, key, name):
    row = db.execute("INSERT INTO feeds (key) VALUES (?)", (key,)).lastrowid
    db.execute("INSERT INTO names VALUES (?, ?)", (row, name))


def found(db, text, *others):
    return [match[:2] for match in lookup.matches(db, text, others)]


@pytest.mark.parametrize(
    "shown",
    [
        "Annabel Lee",
        "annabel lee",
        "Annabel…",
        "@10CzibMf",
        "@10CzibMf…",
        "@10CzibMf...",
        "@10Cz",
        ANN.removesuffix(".ed25519"),
        "(@10CzibMf)",
        "Annabel Lee (@10CzibMf)",
        "Her former\\x1b name (@10CzibMf)",
    ],
)
def test_each_form_that_is_shown_finds_its_feed_and_log(db, shown):
    assert found(db, shown) == found(db, f" “{shown}”\n") == [(ANN, None)]
    assert found(db, f"{shown}/farm/barn") == [(ANN, "farm/barn")]


def test_a_slash_may_be_part_of_an_id_or_a_name(db):
    for shown in ("@Sl4s/hed", "AC/DC", "AC/DC (@Sl4s/hed)"):
        assert found(db, shown) == [(SLASHED, None)]
        assert found(db, f"{shown}/tour") == [(SLASHED, "tour")]


@pytest.mark.parametrize("text", ["", "…", "@", "@10", "Annabel", "@10czibmf", "%", "\udcff", "/"])
def test_too_little_finds_nothing(db, text):
    assert found(db, text) == []


@pytest.mark.parametrize(
    "name", ["me", ANN, "@10CzibMf", "@10CzibMf…", "@10CzibMf/log", "Ann (@10CzibMf)", "@Unknown0"]
)
def test_no_name_passes_for_an_id(db, name):
    add(db, EVE, name)
    assert EVE not in dict(found(db, name))


@pytest.mark.parametrize(
    ("key", "name", "text"),
    [
        (EVE, "ANNABEL LEE\u200b", "Annabel Lee"),
        (EVE, "Annabel Lee/log", "Annabel Lee/log"),
        (EVE, "Annabel…", "Annabel…"),
        (feed("10CzibMf0"), "Eve", "Annabel Lee (@10CzibMf)"),
    ],
)
def test_an_impostor_is_found_too_and_comes_after_a_friend(db, key, name, text):
    add(db, key, name)
    assert dict(found(db, text)).keys() == {ANN, key}
    for friend in (ANN, key):
        db.execute("DELETE FROM contacts")
        db.execute("INSERT INTO contacts SELECT id, ?, 1 FROM feeds WHERE key = ?", (friend, ME))
        first, second = lookup.matches(db, text)
        assert (first.feed, first.is_close, second.is_close) == (friend, True, False)


def test_a_feed_that_is_only_followed_or_connected_has_a_short_id_too(db):
    db.execute("INSERT INTO contacts SELECT id, ?, 1 FROM feeds WHERE key = ?", (EVE, ANN))
    assert found(db, EVE[:9]) == [(EVE, None)]
    assert found(db, "@Peer", feed("Peer")) == [(feed("Peer"), None)]


def test_a_short_id_reads_no_name(db):
    statements = []
    db.set_trace_callback(statements.append)
    assert found(db, "Annabel Lee (@10CzibMf)/log")
    assert not any("FROM names" in statement for statement in statements)
