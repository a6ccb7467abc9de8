"""What a lake's copy of the own feeds does to a home. It needs no Spark."""

from contextlib import closing

from ebt_node.pipeline import store_writer
from ebt_node.storage.db import database
from ebt_node.storage.feeds import publish_locks, reading
from ebt_node.storage.formats.logs import LOGS
from tests.support.signed import ANN, SENSOR, blocks, posts


def test_own_records_beyond_a_gap_show_how_much_was_signed_and_only_a_logs_are_stored():
    runs = [posts(5)[3:], LOGS.check(SENSOR, blocks(range(7))[4:]).records]
    written = store_writer.Written()
    with closing(database.open_writer(None)) as db:
        store_writer.append_runs(db, runs, ANN.id, written)
        assert {feed: (head.first, head.sequence) for feed, head in reading.heads(db).items()} == {
            SENSOR: (5, 7)
        }
        assert {feed: held.floor for feed, held in publish_locks.load(db).items()} == {
            ANN.id: 5,
            SENSOR: 7,
        }
    assert written.refused.keys() == {ANN.id}
