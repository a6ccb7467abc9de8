"""Where a stream gets its pages of records: from a store on this host, or from a node's API."""

import os
from typing import Protocol

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import sources, store_reader
from ebt_node.pipeline.node_api import NodeApi
from ebt_node.pipeline.paths import Location, is_http
from ebt_node.storage.db import database
from ebt_node.storage.feeds import record_pages
from ebt_node.storage.feeds.record_pages import PAGE_RECORDS, RecordPage
from ebt_node.web.json_codec import decoder


class StreamSource(Protocol):
    """A node whose records can be read in order."""

    # As the tables `sightings` and `rejected` have it.
    name: str

    def page(self, after: str | None, stream: str | None, limit: int = PAGE_RECORDS) -> RecordPage:
        """With a stream's name, the node is also asked to keep all that follows `after`."""


def source_at(node: Location, token_file: Location | None) -> StreamSource:
    if is_http(node):
        return _Remote(NodeApi(os.fspath(node), token_file))
    if token_file is not None:
        raise InvalidInputError(
            "a token is for a node's URL, which starts with http:// or https://"
        )
    return _Local(node)


class _Local:
    def __init__(self, home: Location) -> None:
        self._store = store_reader.store_at(home)
        self._holder = store_reader.Holder(self._store)
        self.name = sources.source_name(self._store)

    def page(self, after: str | None, stream: str | None, limit: int = PAGE_RECORDS) -> RecordPage:
        with store_reader.opened(self._store) as db, database.snapshot(db):
            start, restarted = record_pages.resume(db, after)
            if stream is not None:
                self._holder.hold(stream, start.arrival)
            return record_pages.page(db, start, restarted, limit)


class _Remote:
    def __init__(self, api: NodeApi) -> None:
        self._api = api
        self.name = api.url

    def page(self, after: str | None, stream: str | None, limit: int = PAGE_RECORDS) -> RecordPage:
        form = self._api.get("/api/records", after=after, stream=stream, limit=limit)
        try:
            page: RecordPage = decoder(RecordPage)(form)
        except (LookupError, TypeError, ValueError):
            raise self._api.not_a_node() from None
        return page
