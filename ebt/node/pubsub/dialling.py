"""The connections that a membership protocol asks for: a swarm's, or episub's."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from ebt_node.config.pubsub_settings import TopicSettings
from ebt_node.errors import EbtError, NetworkError
from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.frames import Contact, Frame
from ebt_node.netproto.ssb.address import parse_address
from ebt_node.node.peers.address_filter import AddressFilter
from ebt_node.node.peers.dial_scheduler import DialScheduler
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import Peer
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.runtime import Tasks, log

# Most connections serve one ping or shuffle. One that outlives this many timeouts replicates feeds.
PROBATION_TIMEOUTS = 3

F = TypeVar("F", bound=Frame)


class MemberDialler:
    """Carries out `Dial` and `Release`. The protocol itself decides when to try again."""

    def __init__(
        self,
        manager: ConnectionManager,
        scheduler: DialScheduler,
        address_filter: AddressFilter,
        settings: TopicSettings,
        is_claimed: Callable[[str, object], bool],
        *,
        may_dial: bool,
    ) -> None:
        """`is_claimed(peer_id, by)` offers a connection to the protocols other than `by`."""
        self._manager = manager
        self._scheduler = scheduler
        self._filter = address_filter
        self._is_claimed = is_claimed
        self._may_dial = may_dial
        # The owner's own addresses, by their first, which is the one that membership knows.
        self._seeds = {str(seed[0]): seed for seed in settings.seeds}
        self._probation = PROBATION_TIMEOUTS * settings.table.membership.timeout
        self._tasks = Tasks()
        # By peer and by protocol, the dials under way; and by peer, what protects its connection.
        self._dials: dict[tuple[str, object], asyncio.Task[None]] = {}
        self._holders: dict[str, asyncio.Task[None]] = {}
        # The last failure of each seed, so that the log says it once.
        self.errors: dict[str, str] = {}

    def dial(
        self, peer_id: str, address: str, by: object, done: Callable[[SsbPeer | None], object]
    ) -> None:
        """`done` gets the connected peer, or None. It is not called before this returns."""
        if (peer_id, by) not in self._dials:
            self._dials[peer_id, by] = self._tasks.spawn(self._dial(peer_id, address, by, done))

    def release(self, peer_id: str, by: object = None) -> None:
        if (dialling := self._dials.pop((peer_id, by), None)) is not None:
            dialling.cancel()
        if peer_id in self._holders and not self._is_claimed(peer_id, by):
            self._holders.pop(peer_id).cancel()

    def refused(self, peer: SsbPeer, cause: str) -> None:
        """The peer was reached, but does not speak the protocol."""
        if not peer.connection.closed:
            self._report(peer.id, cause)
        self.release(peer.id)

    def vet(self, frame: F, sender: str, speaker: str) -> F:
        return vet_frame(self._filter, frame, sender, speaker)

    async def close(self) -> None:
        await self._tasks.close()

    async def _dial(
        self, peer_id: str, address: str, by: object, done: Callable[[SsbPeer | None], object]
    ) -> None:
        reached = None
        try:
            async with self._connection_to(address) as peer:
                assert isinstance(peer, SsbPeer)
                self._hold(reached := peer)
        except EbtError as error:
            self._report(peer_id, str(error))
        del self._dials[peer_id, by]
        done(reached)

    def _connection_to(self, address: str) -> AbstractAsyncContextManager[Peer]:
        if not self._may_dial and self._manager.connected(parse_address(address).id) is None:
            raise NetworkError("this node dials nobody by itself")
        if address in self._seeds:
            return self._manager.connection_to(self._seeds[address], in_passing=True)
        return self._scheduler.visit([parse_address(address)], None, in_passing=True)

    def _hold(self, peer: SsbPeer) -> None:
        """Protect the connection until it is released, or ends."""
        manager, peer_id = self._manager, peer.id

        def let_go(holder: asyncio.Task[None]) -> None:
            manager.unprotect(peer_id)
            if self._holders.get(peer_id) is holder:
                del self._holders[peer_id]

        manager.protect(peer_id)
        if (former := self._holders.get(peer_id)) is not None:
            former.cancel()
        self._holders[peer_id] = self._tasks.spawn(peer.connection.wait_closed())
        self._holders[peer_id].add_done_callback(let_go)
        if not peer.may_replicate.is_set():
            peer.tasks.spawn(self._replicate_if_it_lasts(peer))

    async def _replicate_if_it_lasts(self, peer: SsbPeer) -> None:
        await asyncio.sleep(self._probation)
        peer.may_replicate.set()

    def _report(self, peer_id: str, cause: str) -> None:
        if all(seed[0].id != peer_id for seed in self._seeds.values()):
            log.debug("%s", cause)
        elif self.errors.get(peer_id) != cause:
            self.errors[peer_id] = cause
            log.warning("cannot join through %s: %s (will try again)", peer_id, cause)


def vet_frame(address_filter: AddressFilter, frame: F, sender: str, speaker: str) -> F:
    """Put every address in a frame that has just been decoded through the address filter."""

    def vetted(contact: Contact) -> Contact:
        return Contact(contact.peer, address_filter.address(*contact, speaker))

    if isinstance(frame, frames.Topics):
        frame.address = address_filter.address(sender, frame.address, speaker)
    elif isinstance(frame, frames.GetNodes) and frame.path:
        frame.address = address_filter.address(frame.path[0], frame.address, speaker)
    elif isinstance(frame, frames.Join | frames.ForwardJoin):
        frame.joiner = vetted(frame.joiner)
    elif isinstance(frame, frames.Shuffle):
        frame.origin = vetted(frame.origin)
    if isinstance(frame, frames.Nodes | frames.Shuffle | frames.ShuffleReply):
        frame.contacts = tuple(map(vetted, frame.contacts))
    return frame
