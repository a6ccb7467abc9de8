"""The parser of a signed trim, and what a store does with any that it takes."""

import json
from functools import cache

from ebt_node.storage.db import database
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import reading, signed_trims, trimming, writing
from ebt_node.storage.formats import classic, logs, trims
from tests.fuzz.target import target
from tests.support.signed import ANN, SENSOR

FIRST = logs.create_block(ANN, "sensor", None, 1, [1, 2], 10)
LATER = logs.create_block(ANN, "sensor", FIRST.id, 3, [3], 30)


@cache
def store():
    db = database.open_writer(None)
    with database.transaction(db):
        writing.append(db, [FIRST, LATER], 0)
    return db


@target(
    "logs",
    json.dumps(trims.Trim(SENSOR, 3, FIRST.id).content()),
    json.dumps(trims.Trim(SENSOR, 900, None).content()),
)
def signed_trim(data):
    """The message is signed between the two blocks, so only the later one's id can drop that."""
    if (trim := trims.read(ANN.id, content := canonical.loads(data))) is None:
        return
    assert trims.read(ANN.id, trim.content()) == trim
    message, db = classic.create(ANN, None, 1, content, 20), store()
    db.execute("BEGIN")
    try:
        writing.append(db, [message], 0)
        before = signed_trims.held_before(db, signed_trims.of_log(db, trim.log), only_proved=False)
        trimming.drop_front(db, trim.log, before)
        head = reading.head(db, SENSOR)
        assert head[:2] == (3, LATER.id) and (head.messages or trim.previous == LATER.id)
    finally:
        db.rollback()
