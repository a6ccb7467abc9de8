"""Why two peers are not level, though neither has anything more to send."""

from ebt_node.replication.link import DECLINED, Link
from ebt_node.replication.state import EbtState
from ebt_node.storage.keys import ids
from ebt_node.storage.network.peers import Tail

_REPAIR = "run `ebt-node verify --repair`"


def of_link(ebt: EbtState, link: Link) -> list[str]:
    """A sentence for each feed that one side wants and the other cannot give."""
    found = [describe_gap(ebt, tail) for tail in tails_out_of_reach(ebt, link)]
    found += [
        _describe_its_gap(ebt, link, feed)
        for feed in link.its_level.gaps
        if DECLINED < link.clock.get(feed, DECLINED) < ebt.holdings.head(feed).sequence
    ]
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


def tails_out_of_reach(ebt: EbtState, link: Link) -> list[Tail]:
    gaps = ebt.fetching.gaps(link)
    return [Tail(link.peer, feed, link.firsts.get(feed, 1), link.clock[feed]) for feed in gaps]


def describe_gap(ebt: EbtState, tail: Tail) -> str:
    needed = ebt.holdings.head(tail.feed).sequence + 1
    if tail.first <= needed:
        return (
            f"{tail.peer} has {tail.feed} only up to {tail.last}, which is less than the tail held"
            " here; sync with a peer that has all of it"
        )
    is_own = ids.author_of(tail.feed) == ebt.holdings.own_id
    return (
        f"there is a gap in {tail.feed}: entries {needed} to {tail.first - 1} are missing, and"
        f" {tail.peer} has only {tail.first} to {tail.last}; sync with a peer that has them"
    ) + ("" if is_own else ", or request the log with --keep to pass over them")


def _describe_its_gap(ebt: EbtState, link: Link, feed: str) -> str:
    ours = ebt.holdings.head(feed)
    if ours.first == 1:
        return f"{link.peer} holds a tail of {feed} beyond {ours.sequence}, where our copy ends"
    return (
        f"{link.peer} cannot go on with {feed}, since it lacks entries from before {ours.first},"
        " where our copy starts"
    )
