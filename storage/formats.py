"""Which format a feed has."""

from ebt_node.storage.classic import CLASSIC
from ebt_node.storage.ids import is_log
from ebt_node.storage.logs import LOGS
from ebt_node.storage.records import FeedFormat


def format_of(feed_key: str) -> FeedFormat:
    return LOGS if is_log(feed_key) else CLASSIC
