"""Why a feed is, or is not, arriving: from the EBT machine, or what the store recalls."""

import sqlite3
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.feeds.missing_past import MissingPast
from ebt_node.node.home import OpenHome
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.replication import shortfalls
from ebt_node.replication.link import DECLINED, OTHER_BRANCH
from ebt_node.replication.scheduler import Scheduler
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import forks, gaps, indexes
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats.records import EMPTY
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers

# Beyond the connected and the dialled, only the latest peers that bear on the feed are shown.
MAX_PAST_PEERS = 20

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
PeerState = Literal[
    "sending",
    "ahead",
    "stalled",
    "level",
    "behind",
    "empty",
    "only_tail",
    "declined",
    "silent",
    "not_asked",
    "no_logs",
    "blocked",
    "other_branch",
    "refused",
    "not_replicating",
    "offline",
]


@dataclass(frozen=True, slots=True)
class PeerExplanation:
    """Where one peer stands on one feed."""

    id: str
    connected: bool
    state: PeerState
    # The same, as a sentence.
    reason: str
    # The sequence that it last said it holds. None if it has not said, or declines the feed.
    holds: int | None
    # It is the peer that we ask to push the feed.
    source: bool
    error: str | None
    # Seconds since 1970.
    error_at: float | None
    last_level: float | None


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
    """What the store remembers of the peers, as it bears on one feed."""

    known: dict[str, peers.KnownPeer]
    clocks: dict[str, int]
    ranges: dict[str, tuple[int, int]]
    errors: dict[str, tuple[str, float]]
    forked: list[str]
    is_announced: bool
    # It is a private log, and we have no key to its latest entry.
    is_closed: bool
    # The entries that come next, if no peer has been found to hold them.
    unreachable: range


_REASONS: dict[PeerState, str] = {
    "sending": "It holds up to {holds}, and is the source.",
    "ahead": "It holds up to {holds}, and is not being asked to send.",
    "stalled": "It claims up to {holds}, but has not sent what it was asked for.",
    "level": "It holds the same {holds} as this node.",
    "behind": "It holds only up to {holds}.",
    "empty": "It wants this feed too, and holds none of it.",
    "only_tail": "It holds up to {holds}, but not the part that comes next here.",
    "declined": "It does not replicate this feed, or keeps it from you because of a block.",
    "silent": "It has said nothing about this feed.",
    "not_asked": "It has not been asked, since this node does not fetch the feed.",
    "no_logs": "It is a classic SSB peer, which carries no named logs.",
    "blocked": "The feed is not exchanged with it, because of a block.",
    "other_branch": "It holds another branch of the feed, so it is not asked.",
    "refused": "The feed is stopped on this connection: {error}.",
    "not_replicating": "It is connected, but not replicating: {error}.",
    "offline": "It is not connected{past}.",
}


@dataclass(frozen=True, slots=True)
class Explainer:
    """Answers `explain`, and keeps each peer's last errors for it."""

    opened: OpenHome
    committer: Committer
    ebt: EbtState
    scheduler: Scheduler
    known_forks: Mapping[str, int]
    guard: ForkGuard
    manager: ConnectionManager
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
        views = [self._peer(feed, peer, recalled) for peer in self._peers_to_show(feed, recalled)]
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
        found.summary.extend([self._conclusion(found, recalled), *self._context(found, recalled)])
        found.summary.extend(f"The {text}." for text in await self.missing_past.of_log(feed))
        found.summary.extend(await self.opened.store.read(self.receipt_notes, feed))
        return found

    def _peers_to_show(self, feed: str, recalled: _Recalled) -> list[str]:
        seen = {peer: at for peer, (_, at) in recalled.errors.items()}
        seen |= {peer.id: peer.last_seen or 0 for peer in recalled.known.values()}
        bearing = {ids.author_of(feed), *recalled.clocks, *recalled.forked}
        past = sorted(seen, key=lambda peer: (peer not in bearing, -seen[peer]))
        dialled = [peer.id for peer in recalled.known.values() if peer.address is not None]
        connected = filter(ids.is_feed_id, self.manager.peers)
        rooms = {peer.id for peer in self.manager.peers.values() if not peer.carries_feeds}
        shown = dict.fromkeys([*connected, *dialled, *past[:MAX_PAST_PEERS]])
        return [peer for peer in shown if peer not in rooms]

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

    def _peer(self, feed: str, peer: str, recalled: _Recalled) -> PeerExplanation:
        ebt, connected = self.ebt, self.manager.peers.get(peer)
        link, known = self.ebt.links.get(peer), recalled.known.get(peer)
        claim = link.clock.get(feed) if link else recalled.clocks.get(peer)
        error, error_at = recalled.errors.get(peer, (None, None))
        state = self._state(feed, peer, claim, recalled)
        cause = link.refused.get(feed) if link else None
        if connected and not link:
            cause = connected.error or "it has opened no replication stream"
        holds = None if claim == DECLINED else claim
        past = "" if claim is None else f"; it last held {claim}"
        if claim == DECLINED:
            past = "; it last declined this feed"
        if objection := self.manager.objection(peer, is_chosen=False):
            past += f"; {objection}"
        is_level = link is not None and ebt.is_level(link)
        return PeerExplanation(
            id=peer,
            connected=connected is not None,
            state=state,
            reason=_REASONS[state].format(holds=holds, error=cause, past=past),
            holds=holds,
            source=ebt.fetching.sources.of(feed) == peer,
            error=error,
            error_at=error_at,
            last_level=time.time() if is_level else known.last_level if known else None,
        )

    def _state(self, feed: str, peer: str, claim: int | None, recalled: _Recalled) -> PeerState:
        ebt, link = self.ebt, self.ebt.links.get(peer)
        holdings, sources, author = ebt.holdings, ebt.fetching.sources, ids.author_of(feed)
        if holdings.blocks(author, peer) or holdings.is_blocked(peer):
            return "blocked"
        if link is None:
            if peer in self.manager.peers:
                return "not_replicating"
            return "other_branch" if peer in recalled.forked else "offline"
        if feed in link.refused:
            return "other_branch" if link.refused[feed] == OTHER_BRANCH else "refused"
        if not ids.is_main_feed(feed) and not link.native:
            return "no_logs"
        if link.leaves_out(feed) and ebt.shares(link, feed):
            return "declined"
        if claim is None:
            return "silent" if ebt.shares(link, feed) else "not_asked"
        ours = holdings.head(feed).sequence
        if claim <= 0:
            return "declined" if claim == DECLINED else "empty"
        if claim <= ours:
            return "level" if claim == ours else "behind"
        if peer not in sources.offers(feed):
            return "only_tail" if feed in ebt.fetching.gaps(link) else "ahead"
        if peer in sources.suspects:
            return "stalled"
        return "sending" if sources.of(feed) == peer else "ahead"

    def _conclusion(self, found: Explanation, recalled: _Recalled) -> str:
        states = {peer.state for peer in found.peers if peer.connected}
        if not found.wanted and found.interest != "own":
            return f"Not arriving: {self._why_unwanted(found)}."
        if trouble := self.ebt.pause_cause:
            return f"Not arriving: fetching is paused, since this node {trouble}."
        if self.ebt.holdings.blocks(ids.author_of(found.feed), self.opened.identity.id):
            return "Not arriving: its author blocks you, so peers keep it from you."
        claims = [peer.holds or 0 for peer in found.peers]
        may_sign = found.interest == "own" and self.guard.refusal(found.feed) is None
        if may_sign and found.sequence >= max([1, *claims]):
            whole = (peer for peer in found.peers if peer.holds == found.sequence)
            count = sum(self._first_at(peer.id, found.feed, recalled) == 1 for peer in whole)
            return f"Written here. Peers known to hold all of it: {count}."
        if self.opened.runs_elsewhere:
            return "Not known: another node runs in this home, and only it sees who is connected."
        if not states:
            return (
                "Not arriving: no peer is connected; use `ebt-node sync`, or `serve` and `connect`."
            )
        if states & {"sending", "ahead"}:
            return f"Arriving: peers hold up to {max(claims)}."
        if "stalled" in states:
            return "Not arriving: every peer that claims more has stalled; connect to another."
        if "only_tail" in states:
            return (
                "Not arriving: peers hold later entries, but not the next;"
                " connect to one that does."
            )
        if found.forked_at is not None and "other_branch" in states:
            return "Not arriving from every peer: its author has signed two histories."
        if states & {"level", "behind"}:
            return "Up to date: no connected peer offers more."
        return "Not arriving: no connected peer offers it; connect to its author, or to a follower."

    def _first_at(self, peer: str, feed: str, recalled: _Recalled) -> int:
        link = self.ebt.links.get(peer)
        return link.firsts.get(feed, 1) if link else recalled.ranges.get(peer, (1, 0))[0]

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
        held = f"{head.first} to {head.sequence}" if head.messages else "none"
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
            said.append(f"You fetch it since `members_of` is {self.ebt.holdings.members.feed}.")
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
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            said.append(f"Its author is blocked by {', '.join(names[:5])}{more}.")
        if found.forked_at is not None:
            said.append(f"It has forked at sequence {found.forked_at}; see `ebt-node forks`.")
        return said


def _recall(db: sqlite3.Connection, keyring: Keyring, feed: str) -> _Recalled:
    return _Recalled(
        # A libp2p peer carries no feeds.
        {peer.id: peer for peer in peers.known(db) if ids.is_feed_id(peer.id)},
        peers.holders(db, feed),
        peers.ranges_held(db, feed),
        peers.last_errors(db, feed),
        forks.on_other_branch(db, feed),
        not ids.is_log(feed) or indexes.is_announced(db, feed),
        ids.is_log(feed) and keyring.is_head_closed(db, feed),
        gaps.unreachable(db, feed),
    )
