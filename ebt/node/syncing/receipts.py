"""Waits until enough peers have said that they hold a message."""

import asyncio

from ebt_node.errors import NetworkError
from ebt_node.node.parts import Parts
from ebt_node.node.syncing.levelling import confirm_by_clock
from ebt_node.storage import peers

# A classic peer acknowledges nothing, so it is asked this often.
ASK_SECONDS = 0.25


async def wait(
    parts: Parts, feed: str, sequence: int, count: int, timeout: float | None
) -> list[str]:
    ledger = parts.ledger
    holders: dict[str, None] = {}

    def enough() -> bool:
        for peer, link in ledger.ebt.links.items():
            if link.clock.get(feed, 0) >= sequence:
                holders[peer] = None
        return len(holders) >= count

    async def ask_classic_peers() -> None:
        while True:
            await asyncio.sleep(ASK_SECONDS)
            sessions = parts.replication.sessions.values()
            silent = [s for s in sessions if not s.link.native and feed in s.link.sent]
            await asyncio.gather(*(confirm_by_clock(session, ledger) for session in silent))

    enough()
    await ledger.committer.flush()  # The clock of a peer that has just left is being saved.
    remembered = await parts.store.read(peers.holders, feed)
    holders |= {peer: None for peer, held in remembered.items() if held >= sequence}
    asking = asyncio.create_task(ask_classic_peers())
    try:
        await ledger.changed.within(timeout, lambda: enough() or ledger.closed)
    finally:
        asking.cancel()
    if not enough():
        raise NetworkError(
            f"only {len(holders)} of {count} peers hold sequence {sequence} of {feed};"
            " connect to more peers that fetch it"
        )
    return list(holders)
