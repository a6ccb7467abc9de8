"""A page of a fleet's members, searched and sorted."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ebt_node.node.maintenance.members import STATES, Member, MemberReports, MemberState
from ebt_node.storage.feeds import indexes
from ebt_node.web.overview.paging import Query, by_name

Order = Literal["state", "name", "last_contact", "last_arrival", "lag", "unreceipted"]


@dataclass(frozen=True, slots=True)
class MemberList:
    """One page of the members, with the totals."""

    # Of all members, whatever the search: how many are in each state.
    states: dict[str, int]
    # A member is silent after this long without contact.
    silent_seconds: float
    matching: int
    members: list[Member]
    # The names that those on this page give themselves.
    names: dict[str, str]


def count_states(members: list[Member]) -> dict[str, int]:
    counts = Counter(member.state for member in members)
    return {state: counts[state] for state in STATES}


async def page(reports: MemberReports, state: MemberState | None, query: Query) -> MemberList:
    everyone = await reports.everyone()
    names = await reports.store.read(indexes.names) if everyone else {}

    def matches(member: Member) -> bool:
        feeds = reports.ebt.holdings.feeds_of(member.id)
        return any(query.search.matches(feed, names.get(member.id)) for feed in feeds)

    matching, shown = await query.select(
        (member for member in everyone if state in (None, member.state)),
        matches=matches,
        order=_orders(names)[query.order],
    )
    named = {member.id: names[member.id] for member in shown if member.id in names}
    return MemberList(count_states(everyone), reports.silent_seconds, matching, shown, named)


def _orders(names: Mapping[str, str]) -> dict[str, Callable[[Member], Any]]:
    def by_contact(member: Member) -> float:
        """The connected are all equal, so that they keep their places."""
        return float("inf") if member.state == "connected" else member.last_contact or 0

    return {
        "state": lambda member: (STATES.index(member.state), by_contact(member)),
        "name": lambda member: by_name(names.get(member.id)),
        "last_contact": by_contact,
        "last_arrival": lambda member: member.last_arrival or 0,
        "lag": lambda member: -member.lag,
        "unreceipted": lambda member: -member.unreceipted,
    }
