"""Waits until enough peers have said that they hold a message."""

import asyncio
import math

from ebt_node.errors import NetworkError
from ebt_node.node.parts import Parts
from ebt_node.node.replication.catch_up import confirm_by_clock
from ebt_node.storage.db import peers

# A classic peer acknowledges nothing, so it is asked this often.
ASK_SECONDS = 0.25


async def wait(
    parts: Parts, feed: str, sequence: int, count: int, timeout: float | None
) -> list[str]:
    ledger, ebt = parts.ledger, parts.ledger.ebt
    # What each peer last said: the end of its copy if that includes the sequence, or else 0.
    reaches: dict[str, int] = {}

    def holders() -> list[str]:
        for peer, session in parts.replication.sessions.items():
            link = session.link
            if link.heard and feed not in link.dated:
                last = link.clock.get(feed, 0)
                holds = link.firsts.get(feed, 1) <= sequence <= last
                # A copy that is being searched for a fork may be of another history.
                is_sure = holds and not parts.replication.forensics.is_busy(session.peer)
                reaches[peer] = last if is_sure else 0
        # So may one of an own feed that is longer than ours, until we have fetched the rest.
        longest = ebt.holdings.head(feed).sequence if feed.startswith(ledger.own_id) else math.inf
        return [peer for peer, last in reaches.items() if 0 < last <= longest]

    async def ask_classic_peers() -> None:
        while True:
            await asyncio.sleep(ASK_SECONDS)
            sessions = parts.replication.sessions.values()
            silent = [s for s in sessions if not s.link.native and feed in s.link.sent]
            await asyncio.gather(*(confirm_by_clock(session, ledger) for session in silent))

    await ledger.committer.flush()  # The clock of a peer that has just left is being saved.
    remembered = await parts.store.read(peers.holders_of, feed, sequence)
    reaches |= {peer: last for peer, last in remembered.items() if peer not in ebt.links}
    asking = asyncio.create_task(ask_classic_peers())
    try:
        with parts.replication.questioning(feed):
            await ledger.changed.within(timeout, lambda: len(holders()) >= count)
    finally:
        asking.cancel()
    if len(found := holders()) < count:
        raise NetworkError(
            f"only {len(found)} of {count} peers hold sequence {sequence} of {feed};"
            " connect to more peers that fetch it"
        )
    return found
