"""What an author says on its main feed about who reads its private logs.

A grant and a revocation are private messages. Each names the feed and the sequence that it was
made for, since a box proves neither, and anyone could copy one into another place.
"""

from binascii import a2b_base64
from collections.abc import Sequence
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.formats.encryption import EPOCH_BYTES, KEY_BYTES, Epoch
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import box, ids

GRANT = "ebt-node/grant"
REVOCATION = "ebt-node/revocation"
# The author takes one place in each box, so that it can find its readers again.
READERS_A_GRANT = box.MAX_RECIPIENTS - 1
# These keep a message within the size that SSB allows.
EPOCHS_A_GRANT = 48
READERS_A_REVOCATION = 80


class Grant(NamedTuple):
    """These feeds are readers of the log, and here are some of its keys."""

    log: str
    readers: Sequence[str]
    # Each epoch, with the sequence that it starts at.
    epochs: Sequence[tuple[Epoch, int]]
    # The readers were not given the log's past.
    from_now: bool = False

    def content(self, sequence: int) -> dict[str, Any]:
        keys = [[*map(ids.to_base64, epoch), start] for epoch, start in self.epochs]
        readers = [*self.readers, ids.author_of(self.log)]
        return _content(GRANT, self.log, sequence, readers, keys=keys, from_now=self.from_now)


class Revocation(NamedTuple):
    """These feeds are to get no more of the log's keys. Only the author can read this."""

    log: str
    readers: Sequence[str]

    def content(self, sequence: int) -> dict[str, Any]:
        author = ids.author_of(self.log)
        return _content(REVOCATION, self.log, sequence, [author], readers=list(self.readers))


def is_about_keys(content: object) -> bool:
    """Such content is the node's own business: no app may publish it, and no inbox shows it."""
    return isinstance(content, dict) and content.get("type") in (GRANT, REVOCATION)


def read(content: object, author: str, sequence: int) -> Grant | Revocation | None:
    """What the decrypted content of that message says. None if it is anything else, or faulty."""
    match content:
        case {"type": kind, "feed": feed, "sequence": at, "log": str(name), **rest} if (
            feed == author and at == sequence
        ):
            try:
                return _read(kind, ids.log_key(author, name), rest)
            except (InvalidInputError, ValueError):
                return None
    return None


def _content(kind: str, log: str, sequence: int, to: list[str], **fields: object) -> dict[str, Any]:
    author, name = ids.split_key(log)
    return {"type": kind, "feed": author, "sequence": sequence, "log": name, **fields, "recps": to}


def _read(kind: object, log: str, content: dict[Any, Any]) -> Grant | Revocation | None:
    match content:
        case {"recps": list(to), "keys": list(keys), "from_now": bool(from_now)} if kind == GRANT:
            readers = [feed for feed in filter(ids.is_feed_id, to) if feed != ids.author_of(log)]
            return Grant(log, readers, list(map(_epoch, keys)), from_now)
        case {"readers": list(readers)} if kind == REVOCATION:
            return Revocation(log, list(filter(ids.is_feed_id, readers)))
    return None


def _epoch(fields: object) -> tuple[Epoch, int]:
    match fields:
        case [str(id), str(key), int(start)] if 0 < start <= MAX_SEQUENCE:
            epoch = Epoch(a2b_base64(id, strict_mode=True), a2b_base64(key, strict_mode=True))
            if (len(epoch.id), len(epoch.key)) == (EPOCH_BYTES, KEY_BYTES):
                return epoch, start
    raise ValueError("a malformed key")
