"""The keys with which one identity reads private logs. Its secret stays in the driver."""

from collections.abc import Iterable
from typing import NoReturn

from pyspark.sql import functions as fn

from ebt_node.errors import NotFoundError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.paths import Location, local_path
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.work import Work
from ebt_node.storage.feeds import reading
from ebt_node.storage.feeds.keyring import Granted, grant_in
from ebt_node.storage.files.home import Home
from ebt_node.storage.formats import encryption
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import read_secret

# A log's key, and the id of one of its epochs.
LogEpoch = tuple[str, bytes]


class Keys:
    """Looks for grants in the home's store, if it has one, and then among the lake's messages.

    The node's `Keyring` will not do, since it needs a store, and one of the present version.
    """

    def __init__(self, home: Location) -> None:
        self._home = Home.at(local_path(home))
        if not self._home.secret.is_file():
            raise NotFoundError(f"there is no secret in {self._home.path}; give --as a node's home")
        self._identity = read_secret(self._home.secret)
        self._granted: dict[str, Granted] = {}
        # What has been searched: each author's feed in the store, and files of the lake.
        self._read_to: dict[str, int] = {}
        self._authors_searched: set[str] = set()
        self._files_searched: set[Place] = set()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an identity's secret must not be sent to executors")

    def find(self, work: Work, epochs: Iterable[LogEpoch]) -> dict[LogEpoch, bytes]:
        """The key of each epoch that this identity can read."""
        wanted = set(epochs)
        if (authors := self._lacking(wanted)) and self._home.store.is_file():
            self._search_store(authors)
        if authors := self._lacking(wanted):
            self._search_lake(work, authors)
        return {epoch: key for epoch in wanted if (key := self._key(*epoch)) is not None}

    def _key(self, log: str, epoch: bytes) -> bytes | None:
        author, name = ids.split_key(log)
        if author == self._identity.id:
            return encryption.own_epoch(self._identity, name or "", epoch).key
        return self._granted[author].key(log, epoch) if author in self._granted else None

    def _lacking(self, epochs: Iterable[LogEpoch]) -> set[str]:
        return {ids.author_of(log) for log, epoch in epochs if self._key(log, epoch) is None}

    def _search_store(self, authors: set[str]) -> None:
        with store_reader.opened(self._home.store) as db:
            for author in authors:
                head, after = reading.head(db, author).sequence, self._read_to.get(author, 0)
                for body in reading.bodies_with(db, author, box.BOXED_END, after):
                    self._learn(body)
                self._read_to[author] = head

    def _search_lake(self, work: Work, authors: set[str]) -> None:
        files = work.lake.files("messages")
        if authors <= self._authors_searched:
            unread = [file for file in files if file.place not in self._files_searched]
        else:
            unread = list(files)
        feeds = sorted(authors)
        if unread := [file for file in unread if file.may_hold_any("feed", feeds)]:
            rows = work.read("messages", unread, "feed", "type", "text")
            boxed = rows.where(fn.col("type").isNull() & fn.col("feed").isin(feeds))
            for row in boxed.select("text").toLocalIterator():
                self._learn(row.text)
        self._authors_searched, self._files_searched = authors, {file.place for file in files}

    def _learn(self, message: bytes | str) -> None:
        if grant := grant_in(self._identity, message):
            self._granted.setdefault(ids.author_of(grant.log), Granted()).add(grant, 0)
