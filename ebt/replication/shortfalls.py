"""Why two peers are not level, though neither has anything more to send."""

from ebt_node.replication.link import DECLINED, Link
from ebt_node.replication.state import EbtState
from ebt_node.storage.keys import ids
from ebt_node.storage.network.peers import Tail

MAX_REMARKS = 16
START_AGAIN = "`export` what is held and `forget` the log, to start again"
_REPAIR = "run `ebt-node verify --repair`"


def of_link(ebt: EbtState, link: Link) -> list[str]:
    """A sentence for each feed that one side wants, and that something done here could bring."""
    windows = ebt.holdings.windows
    stuck = [tail for tail in tails_out_of_reach(ebt, link) if _has_cure(ebt, tail.feed)]
    found = [describe_gap(ebt, tail) for tail in stuck]
    found += [_describe_its_gap(ebt, link, log) for log in _its_gaps(ebt, link) if log in windows]
    found += [
        f"our copy of {feed} is damaged; {_REPAIR}"
        for feed in link.unreadable
        if feed in link.refused
    ]
    return found + [
        f"the copy of {feed} at {link.peer} is damaged; {_REPAIR} there"
        for feed in link.its_level.unreadable
        if link.clock.get(feed) == DECLINED
    ]


def remarks(ebt: EbtState, link: Link) -> list[str]:
    """As `of_link`, for the gaps that no sync between these two can close, and that fail none."""
    windows = ebt.holdings.windows
    empty = [tail for tail in tails_out_of_reach(ebt, link) if not _has_cure(ebt, tail.feed)]
    return [describe_gap(ebt, tail) for tail in empty[:MAX_REMARKS]] + [
        _describe_its_gap(ebt, link, log) for log in _its_gaps(ebt, link) if log not in windows
    ]


def tails_out_of_reach(ebt: EbtState, link: Link) -> list[Tail]:
    """A window passes over any gap, so it only waits for a peer that holds no block."""
    gaps = [feed for feed in ebt.fetching.gaps(link) if feed not in ebt.holdings.windows]
    return [Tail(link.peer, feed, link.firsts.get(feed, 1), link.clock[feed]) for feed in gaps]


def describe_gap(ebt: EbtState, tail: Tail) -> str:
    ours, (author, name) = ebt.holdings.head(tail.feed), ids.split_key(tail.feed)
    has = f"only {tail.first} to {tail.last}" if tail.first <= tail.last else "trimmed them"
    if not _has_cure(ebt, tail.feed):
        pass_over = ""
    elif author == ebt.holdings.own_id:
        before = ours.sequence + 1 if tail.first <= tail.last else tail.first
        pass_over = f", or trim {name!r} before {before} with --force to pass over them"
    else:
        pass_over = f", or {START_AGAIN}"
    return (
        f"there is a gap in {tail.feed}: entries {ours.sequence + 1} to {tail.first - 1} are"
        f" missing, and {tail.peer} has {has}; sync with a peer that has them{pass_over}"
    )


def _has_cure(ebt: EbtState, log: str) -> bool:
    """Another's log that holds no entry goes on by itself, as soon as a peer has a block."""
    return ebt.holdings.head(log).messages > 0 or log.startswith(ebt.holdings.own_id)


def _its_gaps(ebt: EbtState, link: Link) -> list[str]:
    return [
        feed
        for feed in link.its_level.gaps
        if DECLINED < link.clock.get(feed, DECLINED) < ebt.holdings.head(feed).first - 1
    ]


def _describe_its_gap(ebt: EbtState, link: Link, feed: str) -> str:
    return (
        f"{link.peer} cannot go on with {feed}, since it lacks entries from before"
        f" {ebt.holdings.head(feed).first}, where our copy starts"
    )
