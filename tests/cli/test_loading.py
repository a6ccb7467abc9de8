"""A command loads only what it uses."""

from contextlib import closing

import pytest

from ebt_node.cli import names
from ebt_node.cli.app import App
from ebt_node.cli.output import Output
from ebt_node.storage.feeds import edges, indexes, message_ids, publish_locks, receipts
from ebt_node.storage.feeds import reading as stored
from ebt_node.storage.files.home import Home, HomeLock
from ebt_node.storage.keys.identity import Identity
from ebt_node.web.operations import network, publishing, reading, sharing
from tests.support.counting import calls_to
from tests.support.nodes import post

BOB = Identity.from_seed(bytes(32)).id


@pytest.fixture
def app(tmp_path):
    with closing(App(Home.at(tmp_path / "ann"), Output(as_json=False), {})) as opened:
        opened.call(reading.init)
        opened.release()
        yield opened


@pytest.fixture
def scans(app, monkeypatch):
    of_all = (stored, "each_head"), (edges, "load"), (receipts, "highest"), (indexes, "names")
    return [calls_to(monkeypatch, *function) for function in of_all]


def test_signing_and_reading_load_nothing_of_other_feeds(app, scans):
    message = app.call(publishing.publish, post())
    app.call(publishing.append, "sensor", [1])
    app.call(sharing.share, "sensor", [BOB])
    app.call(publishing.follow, BOB)
    app.release()
    found = [app.call(reading.get, message.id)]
    app.stream(reading.read, found.append, "me", "sensor")
    assert [one.sequence for one in found] == [1, 1] and not any(scans)
    assert app.call(network.status).logs == 1 and all(scans[:2])


def test_whoami_loads_nothing_of_the_own_feeds_either(app, scans, monkeypatch):
    scans += calls_to(monkeypatch, stored, "heads_of"), calls_to(monkeypatch, publish_locks, "load")
    assert app.call(reading.whoami).id.startswith("@") and not any(scans)


def test_get_indexes_the_ids_once_unless_the_home_is_busy(app, monkeypatch):
    messages = app.call(publishing.publish_many, [post(number) for number in range(5)])
    app.release()
    monkeypatch.setattr(message_ids, "MAX_UNINDEXED", 2)
    indexings, lock = calls_to(monkeypatch, message_ids, "catch_up"), HomeLock(app.home)
    lock.acquire()
    assert app.call(reading.get, messages[0].id) == messages[0] and not indexings
    lock.release()
    assert [app.call(reading.get, one.id) for one in messages] == messages
    assert len(indexings) == 1


def test_names_are_fetched_singly_until_many_have_been_shown(app, scans):
    me = app.call(reading.whoami).id
    app.call(publishing.publish, {"type": "about", "about": me, "name": "Ann"})
    shown, app.feeds_shown = [], lambda message: [message.author]
    app.stream(reading.read, lambda message: shown.append(app.bare_name(message.author)), "me")
    assert shown == ["Ann"] and not scans[-1]
    for _ in range(3 * names.MAX_LOOKUPS):
        assert app.bare_name(Identity.generate().id) is None
    assert len(scans[-1]) == 1 and app.bare_name(me) == "Ann"
