"""Why a feed is, or is not, arriving."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.feeds.missing_past import MissingPast
from ebt_node.node.home import OpenHome
from ebt_node.node.maintenance.explain_peers import PeerExplainer, PeerExplanation
from ebt_node.node.maintenance.members import Member, MemberReports
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.node.wording import listed
from ebt_node.replication import shortfalls
from ebt_node.replication.scheduler import Scheduler
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import gaps, indexes
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats.records import EMPTY
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers

# A connection's end and the commit of its last record are stamped within this of each other.
_SAME_VISIT_SECONDS = 5
_OFFERING, _LEVEL, _ABSENT = {"sending", "ahead"}, {"level", "behind"}, {"offline", "unresponsive"}
_DECLINED = "the connected peers decline it, since they do not carry it or its author blocks you"
_SPANS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))

Interest = Literal[
    "own",
    "requested",
    "followed",
    "member",
    "blocked",
    "revoked",
    "out_of_range",
    "log_not_chosen",
    "over_budget",
]


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why one feed is, or is not, arriving."""

    # A feed's id, or FEED/NAME for a log, and the last sequence held of it.
    feed: str
    sequence: int
    # Whether it is fetched, and why or why not.
    wanted: bool
    interest: Interest
    # The author's distance in follows, and the chain from us that gives it. If the chain ends in
    # a block or an unfollow, there is no distance.
    hops: int | None
    path: list[str]
    blocked_by: list[str]
    forked_at: int | None
    peers: list[PeerExplanation]
    # The whole answer in plain sentences, the conclusion first.
    summary: list[str]


class _Recalled(NamedTuple):
    """What the store says of one feed."""

    is_announced: bool
    # It is a private log, and we have no key to its latest entry.
    is_closed: bool
    # The entries that come next, if no peer has been found to hold them.
    unreachable: range
    # For a main feed: the logs that it announces.
    logs: list[str]


@dataclass(frozen=True, slots=True)
class Explainer:
    """Answers `explain`, and keeps each peer's last errors for it."""

    opened: OpenHome
    committer: Committer
    ebt: EbtState
    scheduler: Scheduler
    known_forks: Mapping[str, int]
    guard: ForkGuard
    peers: PeerExplainer
    members: MemberReports
    keyring: Keyring
    missing_past: MissingPast
    receipt_notes: Callable[[sqlite3.Connection, str], list[str]]

    def on_peer_failed(self, event: PeerFailed) -> None:
        if ids.is_feed_id(peer := event.peer_id):
            error = peer, event.feed, event.cause, time.time()
            self.committer.submit_quietly(lambda db: peers.note_error(db, *error))

    async def explain(self, feed: str) -> Explanation:
        if self.opened.store.writable:
            await self.committer.flush()  # What a peer that has just left held is being saved.
        recalled = await self.opened.store.read(_recall, self.keyring, feed)
        author = ids.author_of(feed)
        graph, holdings = self.scheduler.graph, self.ebt.holdings
        views, member = await self.peers.of_feed(feed), await self.members.one(author)
        distance = graph.distances.get(author, -1)
        found = Explanation(
            feed=feed,
            sequence=holdings.heads.get(feed, EMPTY).sequence,
            wanted=feed in holdings.wanted,
            interest=self._interest(feed),
            hops=distance if distance >= 0 else None,
            path=graph.path_to(author),
            blocked_by=sorted(holdings.blockers.get(author, ())),
            forked_at=self.known_forks.get(feed),
            peers=views,
            summary=[],
        )
        found.summary.append(self._own_cause(found, member) or self._cause_at_peers(found, member))
        found.summary.extend(self._about_member(member, recalled.logs))
        found.summary.extend(self._context(found, recalled))
        found.summary.extend(f"The {text}." for text in await self.missing_past.of_log(feed))
        found.summary.extend(await self.opened.store.read(self.receipt_notes, feed))
        return found

    def _interest(self, feed: str) -> Interest:
        scheduler, author = self.scheduler, ids.author_of(feed)
        priority = scheduler.priority(author)
        if author == self.opened.identity.id:
            return "own"
        if self.ebt.holdings.is_blocked(author):
            return "blocked"
        if author in self.ebt.holdings.members.revoked:
            return "revoked"
        if priority is None:
            return "out_of_range"
        if scheduler.is_evicted(feed, priority):
            return "over_budget"
        if feed not in self.ebt.holdings.wanted:
            return "log_not_chosen"
        is_followed = scheduler.graph.distances.get(author, -1) >= 0
        if not is_followed or feed in scheduler.requests:
            return "requested"
        return "member" if author in self.ebt.holdings.members else "followed"

    def _own_cause(self, found: Explanation, member: Member | None) -> str | None:
        """The conclusion, if it does not depend on who is connected."""
        if not found.wanted and found.interest != "own":
            return f"Not arriving: {self._why_unwanted(found)}."
        if trouble := self.ebt.pause_cause:
            return f"Not arriving: fetching is paused, since this node {trouble}."
        if self.ebt.holdings.blocks(ids.author_of(found.feed), self.opened.identity.id):
            return "Not arriving: its author blocks you, so peers keep it from you."
        if found.forked_at is not None and not (member and member.state == "silent"):
            return "Forked: its author has signed two histories, and this node holds only one."
        may_sign = found.interest == "own" and self.guard.refusal(found.feed) is None
        if may_sign and found.sequence >= max([1, *(peer.holds or 0 for peer in found.peers)]):
            count = sum((peer.first, peer.holds) == (1, found.sequence) for peer in found.peers)
            return f"Written here. Peers known to hold all of it: {count}."
        if self.opened.runs_elsewhere:
            return "Not known: another node runs in this home, and only it sees who is connected."
        return None

    def _cause_at_peers(self, found: Explanation, member: Member | None) -> str:
        states = {peer.state for peer in found.peers if peer.connected}
        author = next((peer for peer in found.peers if peer.id == ids.author_of(found.feed)), None)
        if coming := [peer.holds or 0 for peer in found.peers if peer.state in _OFFERING]:
            return f"Arriving: peers hold up to {max(coming)}."
        if "stalled" in states:
            return "Not arriving: every peer that claims more has stalled; connect to another."
        if "only_tail" in states:
            return (
                "Not arriving: peers hold later entries, but not the next;"
                " connect to one that does."
            )
        if member is not None and member.state in ("silent", "never_heard"):
            return _why_silent(member, author, found.peers)
        if states == {"unresponsive"}:
            return "Not arriving: the connected peers have stopped answering."
        if author is not None and author.state == "unresponsive":
            return "Not arriving: its author is connected, but has stopped answering."
        absent = (peer.holds or 0 for peer in found.peers if peer.state in _ABSENT)
        if states and (most := max(absent, default=0)) > found.sequence:
            return f"Not arriving: peers have offered up to {most}, but none of those is there now."
        if states & _LEVEL:
            return "Up to date: no connected peer offers more."
        if author is not None and author.state == "declined":
            return "Not arriving: its author declines to send it, as it does if it blocks you."
        if member and (visit := _last_visit(member)) and author and author.holds == found.sequence:
            return f"Up to date as of {_since(visit)} ago, when its author was last connected."
        return f"Not arriving: {_why_nobody_offers(found, author, states)}."

    def _about_member(self, member: Member | None, logs: list[str]) -> Iterator[str]:
        if member is None or member.last_contact is None:
            return
        if member.last_connected is None:
            yield "Its author has never connected to this node itself."
        elif member.state != "connected":
            yield f"Its author was last connected {_since(member.last_connected)} ago."
        if member.last_arrival is not None:
            yield f"Its author's latest record arrived {_since(member.last_arrival)} ago."
        names = {log: ids.split_key(log)[1] or "" for log in logs}
        if left_out := [names[log] for log in logs if log not in self.ebt.holdings.wanted]:
            yield f"The setting `logs` leaves out these of its logs: {listed(left_out)}."
        if forked := [names[log] for log in logs if log in self.known_forks]:
            yield f"These of its logs have forked: {listed(forked)}."

    def _why_unwanted(self, found: Explanation) -> str:
        members = self.ebt.holdings.members
        match found.interest:
            case "revoked":
                return f"{members.feed} has unfollowed or blocked its author, who is no member"
            case "out_of_range" if ids.author_of(found.feed) in members:
                return f"its author is a member, but hops is {self.scheduler.hops}; request it"
            case "out_of_range" if members.feed is not None:
                return f"its author is not a member; have {members.feed} follow it, or request it"
            case "blocked":
                return "you block its author; `ebt-node unblock` undoes that"
            case "over_budget":
                return "it was dropped to stay within the disk budget; raise disk_budget"
            case "log_not_chosen":
                return "this log is not fetched; request it with --log, or match it with --logs"
        if len(found.path) > 1:
            edge = self.scheduler.graph.edges[found.path[-2]][found.path[-1]]
            who = "you have" if len(found.path) == 2 else f"{found.path[-2]} has"
            what = "blocked" if edge == indexes.BLOCK else "unfollowed"
            return f"{who} {what} its author, and no follow outweighs that; follow or request it"
        return f"it is not within {self.scheduler.hops} hops of you; follow or request it"

    def _context(self, found: Explanation, recalled: _Recalled) -> list[str]:
        head = self.ebt.holdings.head(found.feed)
        spans = {0: "none", 1: f"only number {head.sequence}"}
        held = spans.get(head.messages, f"{head.first} to {head.sequence}")
        said = [f"This node holds {held} of it."]
        if head.sequence and not head.messages:
            said.append(f"It was trimmed up to {head.sequence}, and goes on from there.")
        if gap := recalled.unreachable:
            way_on = "" if found.interest == "own" else f", or {shortfalls.START_AGAIN}"
            said.append(
                f"Entries {gap[0]} to {gap[-1]} are at no peer that has been reached;"
                f" sync with one that has them{way_on}."
            )
        if found.interest == "own":
            said.append("It is your own.")
            if refusal := self.guard.refusal(found.feed):
                said.append(f"Publishing is held: {refusal}.")
        elif found.interest == "requested":
            said.append("You requested it, or one of its author's logs.")
        elif found.interest == "member":
            said.append("You fetch it since its author is a member.")
        if ids.author_of(found.feed) in self.ebt.holdings.withheld:
            said.append(
                "It is not served to others, since its author's later blocks would be missed."
            )
        if found.hops:
            chain = " > ".join(["you", *found.path[1:]])
            said.append(f"Its author is {found.hops} hop{'s' * (found.hops > 1)} away: {chain}.")
        if not recalled.is_announced:
            said.append("What is held of its author's main feed announces no log of that name.")
        if recalled.is_closed:
            said.append(
                "It is private, and this node has no key to its latest entry; its author can"
                " `share` it."
            )
        if found.blocked_by:
            names = ["you" if one == self.opened.identity.id else one for one in found.blocked_by]
            said.append(f"Its author is blocked by {listed(names)}.")
        if found.forked_at is not None:
            said.append(f"It has forked at sequence {found.forked_at}; see `ebt-node forks`.")
        return said


def _why_nobody_offers(found: Explanation, author: PeerExplanation | None, states: Set[str]) -> str:
    if not states:
        cause, cure = "no peer is connected", "use `ebt-node sync`, or `serve` and `connect`"
    elif "declined" in states and found.sequence:
        cause, cure = _DECLINED, "connect to a peer that carries it"
    else:
        cause, cure = "no connected peer offers it", "connect to its author, or to a follower"
    if author and author.error and (author.error_at or 0) > (author.last_level or 0):
        return f"{cause}, and the last contact with its author failed: {author.error}"
    return f"{cause}; {cure}"


def _why_silent(
    member: Member, author: PeerExplanation | None, views: list[PeerExplanation]
) -> str:
    if member.last_contact is None:
        return (
            "Never heard: its author has not connected here, and nothing of it has arrived; check"
            " that it has synced with a relay since it became a member."
        )
    if visit := _last_visit(member):
        # An error that repeats keeps its first time for a while.
        is_late = author and (author.error_at or 0) >= visit - peers.REPEAT_SECONDS
        error = f" (last error: {author.error})" if author and is_late else ""
        cause = f"it has not connected again{error}; look at the device and its network"
    elif carriers := [peer.id for peer in views if peer.state in _LEVEL]:
        cause = f"the connected peers have nothing newer; ask at {listed(carriers)}"
    elif any(peer.state == "declined" for peer in views):
        cause = f"{_DECLINED}; connect to a relay that carries it"
    else:
        cause = "no connected peer carries it; connect to a relay"
    return f"Silent for {_since(member.last_contact)}: {cause}."


def _last_visit(member: Member) -> float | None:
    """When it was last connected, unless something of it has arrived since by another way."""
    is_latest = (member.last_connected or 0) >= (member.last_contact or 0) - _SAME_VISIT_SECONDS
    return member.last_connected if is_latest else None


def _since(moment: float) -> str:
    seconds = max(0, time.time() - moment)
    unit, length = next((span for span in _SPANS if seconds >= 2 * span[1]), _SPANS[-1])
    return f"{int(seconds // length)} {unit}{'s' * (int(seconds // length) != 1)}"


def _recall(db: sqlite3.Connection, keyring: Keyring, feed: str) -> _Recalled:
    return _Recalled(
        not ids.is_log(feed) or indexes.is_announced(db, feed),
        ids.is_log(feed) and keyring.is_head_closed(db, feed),
        gaps.unreachable(db, feed),
        indexes.logs_of(db, feed),
    )
