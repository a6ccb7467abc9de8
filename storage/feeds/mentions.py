"""The blobs that private messages and the values of log entries name.

These are in no index, which would give away what is private, so they are found by reading.
"""

import sqlite3
from collections.abc import Iterable

from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import indexes
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.reading import Stored
from ebt_node.storage.formats import classic, logs
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity


def blobs_in(
    db: sqlite3.Connection, records: Iterable[Stored], identity: Identity, keyring: Keyring
) -> set[bytes]:
    found: set[bytes] = set()
    for stored in records:
        if format_of(stored.feed) is logs.LOGS:
            found.update(indexes.blobs_in(keyring.payload(db, stored.feed, stored.body)))
        elif not ids.is_main_feed(stored.feed):
            found.update(indexes.blobs_in(stored.body))
        elif box.BOXED_END in stored.body:
            content = box.unseal(identity, classic.decode_message(stored.body, 0).content)
            found.update(indexes.blobs_in(canonical.compact(content)))
    return found
