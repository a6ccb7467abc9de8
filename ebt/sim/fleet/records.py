"""What a fleet's members sign. The model stores none of it, and takes the sizes from here."""

from random import Random
from typing import NamedTuple

from ebt_node.storage.feeds import indexes
from ebt_node.storage.feeds.readers import Announcement
from ebt_node.storage.formats import classic, encryption, logs
from ebt_node.storage.formats.encryption import Epoch
from ebt_node.storage.formats.grants import Grant
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import SEED_BYTES, Identity

LOG = "sensor"
# The sequences in a device's main feed of its ask for receipts, and of its log's announcement.
ASK, ANNOUNCEMENT = 2, 3

_TIMESTAMP = 1_800_000_000_000


class Sizes(NamedTuple):
    """In bytes: each message of a device's main feed, and a block with one entry."""

    enrolment: list[int]
    entry: int


def enrolment(device: Identity, reader: str, epoch: Epoch, timestamp: int) -> list[Record]:
    """The main feed of a device that has shared its log, and keeps it until the reader signs."""
    log, records = ids.log_key(device.id, LOG), list[Record]()
    for content in (
        box.seal(Grant(log, [reader], [(epoch, 1)]).content(1), [reader, device.id]),
        {"type": indexes.RECEIPT_ASK, "name": LOG, "readers": {reader: True}},
        Announcement(log, epoch.id).content(),
    ):
        previous = records[-1].id if records else None
        records.append(classic.create(device, previous, len(records) + 1, content, timestamp))
    return records


def value_of(size: int) -> bytes:
    """An entry that does not compress."""
    return Random(0).randbytes(size)


def sizes(reader: str, value_size: int) -> Sizes:
    device = Identity.from_seed(bytes(SEED_BYTES))
    epoch = encryption.own_epoch(device, LOG, encryption.new_epoch_id())
    block = logs.create_block(device, LOG, None, 1, [value_of(value_size)], _TIMESTAMP, epoch)
    main_feed = enrolment(device, reader, epoch, _TIMESTAMP)
    return Sizes([len(record.body) for record in main_feed], len(block.body))


def id_for(name: str) -> str:
    """A well-formed id that can be read in a trace. No key belongs to it."""
    return f"@{name:+<42}A=.ed25519"
