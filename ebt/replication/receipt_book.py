"""Who is asked for receipts of each log, and the highest that each has given."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.keys import ids

Value = TypeVar("Value")
# For a log and a reader: whether the author asks it.
Asks = Mapping[tuple[str, str], bool]


class ReceiptBook:
    """Holds at most one receipt for each ask, and only receipts that are on disk."""

    def __init__(self, asks: Asks, receipts: Iterable[Receipt] = ()) -> None:
        # By log and reader. None is a reader that is asked, and has not answered.
        self.logs: dict[str, dict[str, Receipt | None]] = {}
        self._by_author: dict[str, dict[str, None]] = {}
        self._by_reader: dict[str, dict[str, None]] = {}
        self.set_asks(asks)
        for receipt in receipts:
            self.put(receipt)

    def asked(self, log: str) -> Collection[str]:
        return self.logs.get(log, ())

    def logs_of(self, author: str) -> Collection[str]:
        """Those of its logs for which anyone is asked."""
        return self._by_author.get(author, ())

    def logs_asked_of(self, reader: str) -> Collection[str]:
        return self._by_reader.get(reader, ())

    def get(self, log: str, reader: str) -> Receipt | None:
        return self.logs[log].get(reader) if log in self.logs else None

    def is_news(self, receipt: Receipt) -> bool:
        """Whether it was asked for, and is higher than the one held."""
        log, reader = receipt.log, receipt.reader
        return reader in self.asked(log) and receipt.outranks(self.get(log, reader))

    def put(self, receipt: Receipt) -> None:
        if self.is_news(receipt):
            self.logs[receipt.log][receipt.reader] = receipt

    def set_asks(self, asks: Asks) -> None:
        for (log, reader), asked in asks.items():
            if asked:
                self.logs.setdefault(log, {}).setdefault(reader, None)
                self._by_author.setdefault(ids.author_of(log), {})[log] = None
                self._by_reader.setdefault(reader, {})[log] = None
            elif reader in self.asked(log):
                _remove(self.logs, log, reader)
                _remove(self._by_reader, reader, log)
                if log not in self.logs:
                    _remove(self._by_author, ids.author_of(log), log)

    def drop_carried(self, own_id: str) -> None:
        """Drop the receipts that are neither by that node nor for it."""
        for log, readers in self.logs.items():
            if not log.startswith(own_id):
                readers.update({reader: None for reader in readers if reader != own_id})

    def clear(self, author: str) -> None:
        """Drop an author's asks, with their receipts."""
        logs = self.logs_of(author)
        self.set_asks({(log, reader): False for log in logs for reader in self.logs[log]})


def _remove(table: dict[str, dict[str, Value]], outer: str, inner: str) -> None:
    del table[outer][inner]
    if not table[outer]:
        del table[outer]
