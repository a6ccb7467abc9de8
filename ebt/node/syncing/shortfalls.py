"""Why two peers are not level, though neither has anything more to send."""

from ebt_node.node.syncing.session import BaseSession
from ebt_node.replication.core import Ebt
from ebt_node.replication.link import Link
from ebt_node.storage.peers import Tail


def of_session(ebt: Ebt, session: BaseSession) -> list[str]:
    """A sentence for each feed that one side wants and the other cannot give."""
    link = session.link
    found = [describe_gap(ebt, tail) for tail in tails_out_of_reach(ebt, link)]
    found += [
        f"{link.peer} cannot go on with {feed}, since it lacks entries from before"
        f" {ebt.holdings.head(feed).first}, where our copy starts"
        for feed in link.its_gaps
        if link.clock.get(feed, 0) < ebt.holdings.head(feed).sequence
    ]
    return found + [
        f"{feed} is not sent: {session.refusals[feed]}"
        for feed in session.unreadable & session.refusals.keys()
    ]


def tails_out_of_reach(ebt: Ebt, link: Link) -> list[Tail]:
    gaps = ebt.fetching.gaps(link)
    return [Tail(link.peer, feed, link.firsts.get(feed, 1), link.clock[feed]) for feed in gaps]


def describe_gap(ebt: Ebt, tail: Tail) -> str:
    needed = ebt.holdings.head(tail.feed).sequence + 1
    if tail.first <= needed:
        return (
            f"{tail.peer} has {tail.feed} only up to {tail.last}, which is less than the tail held"
            " here; sync with a peer that has all of it"
        )
    return (
        f"there is a gap in {tail.feed}: entries {needed} to {tail.first - 1} are missing, and"
        f" {tail.peer} has only {tail.first} to {tail.last}; sync with a peer that has them,"
        " or request the log with --keep to pass over them"
    )
