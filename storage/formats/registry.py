"""Which format a feed has."""

from collections.abc import Sequence

from ebt_node.storage.formats import classic
from ebt_node.storage.formats.logs import LOGS
from ebt_node.storage.formats.records import Checked, FeedFormat
from ebt_node.storage.keys.ids import is_log


def format_of(feed_key: str) -> FeedFormat:
    return LOGS if is_log(feed_key) else classic.CLASSIC


def check_runs(runs: Sequence[tuple[str, Sequence[bytes]]]) -> list[Checked]:
    """`check` for each (feed, bodies). Many short runs cost no more than one long one."""
    main = iter(classic.check_runs(run for run in runs if not is_log(run[0])))
    return [LOGS.check(feed, bodies) if is_log(feed) else next(main) for feed, bodies in runs]
