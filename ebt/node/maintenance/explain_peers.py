"""Where each peer stands on one feed: from its link, or from what the store recalls."""

import sqlite3
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.replication.link import DECLINED, OTHER_BRANCH
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import forks
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers

# Beyond the connected and the dialled, only the latest peers that bear on the feed are shown.
MAX_PAST_PEERS = 20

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
    "unresponsive",
    "offline",
]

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
    "unresponsive": "It is connected, but has stopped answering.",
    "offline": "It is not connected{past}.",
}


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
    # Where its copy starts, if it holds any.
    first: int | None


class _Recalled(NamedTuple):
    """What the store remembers of the peers, as it bears on one feed."""

    known: dict[str, peers.KnownPeer]
    clocks: dict[str, int]
    ranges: dict[str, tuple[int, int]]
    errors: dict[str, tuple[str, float]]
    forked: list[str]


@dataclass(frozen=True, slots=True)
class PeerExplainer:
    """Gives the peers of an explanation."""

    store: Store
    ebt: EbtState
    manager: ConnectionManager

    async def of_feed(self, feed: str) -> list[PeerExplanation]:
        recalled = await self.store.read(_recall, feed)
        return [self._peer(feed, peer, recalled) for peer in self._peers_to_show(feed, recalled)]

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
        first = link.firsts.get(feed, 1) if link else recalled.ranges.get(peer, (1, 0))[0]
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
            first=first if holds else None,
        )

    def _state(self, feed: str, peer: str, claim: int | None, recalled: _Recalled) -> PeerState:
        ebt, link = self.ebt, self.ebt.links.get(peer)
        holdings, sources, author = ebt.holdings, ebt.fetching.sources, ids.author_of(feed)
        if holdings.blocks(author, peer) or holdings.is_blocked(peer):
            return "blocked"
        if (connected := self.manager.peers.get(peer)) and connected.is_unresponsive:
            return "unresponsive"
        if link is None:
            if connected:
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


def _recall(db: sqlite3.Connection, feed: str) -> _Recalled:
    return _Recalled(
        # A libp2p peer carries no feeds.
        {peer.id: peer for peer in peers.known(db) if ids.is_feed_id(peer.id)},
        peers.holders(db, feed),
        peers.ranges_held(db, feed),
        peers.last_errors(db, feed),
        forks.on_other_branch(db, feed),
    )
