"""Where a stream gets its pages of records: from a store on this host, or from a node's API."""

from typing import Protocol

from ebt_node.pipeline import sources, store_reader
from ebt_node.pipeline.node_api import NodeApi, api_at
from ebt_node.pipeline.paths import Location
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
    return _Remote(api) if (api := api_at(node, token_file)) else _Local(node)


class _Local:
    def __init__(self, home: Location) -> None:
        self._store = store_reader.store_at(home)
        self.name = sources.source_name(self._store)

    def page(self, after: str | None, stream: str | None, limit: int = PAGE_RECORDS) -> RecordPage:
        with store_reader.opened(self._store) as db, database.snapshot(db):
            start, restarted = record_pages.resume(db, after)
            kept = stream is not None and store_reader.hold(self._store, stream, start.arrival)
            return record_pages.page(db, start, restarted, limit)._replace(kept=kept)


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
