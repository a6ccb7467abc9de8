"""Drives the membership protocol, which chooses and repairs a node's connections in a swarm.

Its frames travel on the stream `ebtNode.swarm({version: 1})`. A node opens that only to a peer that
the protocol has it dial, so a pub that a member connects to is never drawn in. A node that is in no
swarm becomes a member when a peer opens the stream, which is how a swarm's first node starts.
"""

import asyncio
from functools import partial
from random import Random
from typing import Any

from ebt_node.config.pubsub_settings import TopicSettings
from ebt_node.errors import RemoteError
from ebt_node.membership import effects
from ebt_node.membership.protocol import SWARM, Membership
from ebt_node.netproto.episub.codec import decode_frame, encode_frame
from ebt_node.netproto.episub.frames import Contact
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.ssb import SsbConnected, SsbPeer
from ebt_node.node.pubsub.dialling import MemberDialler
from ebt_node.node.pubsub.wires import SsbChannel, Wire
from ebt_node.node.runtime import Alarm, Tasks, log, now

METHOD = "ebtNode.swarm"
ARGUMENTS = {"version": 1}
PACKETS_PER_TURN = 64


class Swarm:
    """Runs the membership protocol over the peers' swarm streams."""

    _membership: Membership

    def __init__(
        self,
        own_id: str,
        manager: ConnectionManager,
        dialler: MemberDialler,
        settings: TopicSettings,
        *,
        may_join: bool,
    ) -> None:
        self.is_member = False
        self._own_id = own_id
        self._manager = manager
        self._dialler = dialler
        self._settings = settings
        self._may_join = may_join
        self._started = asyncio.Event()
        self._alarm = Alarm(self._on_alarm)
        self._tasks = Tasks()
        self.wires: dict[str, Wire] = {}
        # The connections on which a stream of ours is open, answered or not.
        self._offers: dict[SsbPeer, Stream] = {}

    def on_connected(self, event: SsbConnected) -> None:
        event.peer.streams[METHOD] = partial(self._answer, event.peer)

    def start(self, me: Contact) -> None:
        self._membership = Membership(me, Random(), self._settings.table.membership)
        self._started.set()
        if self._may_join and self._settings.seeds:
            self._join()

    def neighbours(self) -> list[str]:
        return list(self._membership.active(SWARM)) if self.is_member else []

    def claim(self, peer_id: str) -> bool:
        """Take over a connection that episub is done with, if the swarm uses it."""
        claimed = self._membership.claim(peer_id, now())
        self._act()
        return claimed

    def warnings(self) -> list[str]:
        is_alone = self.is_member and not self.neighbours()
        return [f"cannot join: {cause}" for cause in self._dialler.errors.values() if is_alone]

    async def close(self) -> None:
        self._may_join = False
        if self.is_member:
            self.is_member = False
            self._membership.leave(SWARM, now())
            self._act()
        self._alarm.stop()
        await self._tasks.close()

    def _join(self) -> None:
        self.is_member = True
        seeds = [Contact(seed[0].id, str(seed[0])) for seed in self._settings.seeds]
        self._membership.join(SWARM, now(), seeds)
        self._act()

    async def _answer(self, peer: SsbPeer, stream: Stream, arguments: list[Any]) -> None:
        if not arguments or arguments[0] != ARGUMENTS:
            raise RemoteError(f"expected {METHOD}({{version: 1}})")
        await self._started.wait()
        if not self.is_member:
            if not (self._may_join and self._settings.table.admit_joiners):
                raise RemoteError("this node is in no swarm, and admits no joiners")
            log.info("%s joins a swarm through this node, which is now a member", peer.id)
            self._join()
        if (crossed := self._offers.get(peer)) is not None:
            if self._own_id < peer.id:
                raise RemoteError("our streams crossed; the lower id's stays")
            crossed.end()
        await self._serve(Wire(peer, SsbChannel(peer.connection, stream)), [])

    def _dialled(self, peer_id: str, peer: SsbPeer | None) -> None:
        if peer is None:
            self._failed(peer_id)
        elif peer_id not in self.wires and peer not in self._offers:
            stream = self._offers[peer] = peer.connection.open(METHOD, ARGUMENTS)
            self._tasks.spawn(peer.connection.metered(self._offer(peer, stream)))

    async def _offer(self, peer: SsbPeer, stream: Stream) -> None:
        wire = Wire(peer, SsbChannel(peer.connection, stream))
        try:
            # A member speaks first, and any other peer refuses.
            if greeting := await wire.receive():
                await self._serve(wire, greeting)
            elif peer.id not in self.wires:
                self._dialler.refused(peer, "it is in no swarm, and admits no joiners")
                self._failed(peer.id)
        finally:
            del self._offers[peer]

    def _failed(self, peer_id: str) -> None:
        if peer_id not in self.wires:
            self._membership.peer_down(peer_id, now())
            self._act()

    async def _serve(self, wire: Wire, packets: list[bytes]) -> None:
        peer_id, membership = wire.peer, self._membership
        if (old := self.wires.get(peer_id)) is not None:
            old.channel.close()
        self.wires[peer_id] = wire
        membership.peer_up(peer_id, now())
        self._act()
        try:
            while packets or (packets := await wire.receive()):
                if self.wires.get(peer_id) is not wire:
                    return
                turn, packets = packets[:PACKETS_PER_TURN], packets[PACKETS_PER_TURN:]
                for frame in wire.decode(decode_frame, turn):
                    frame = self._dialler.vet(frame, peer_id, wire.host)
                    membership.receive(peer_id, frame, now())
                self._act()
                if packets:
                    await asyncio.sleep(0)
        finally:
            wire.channel.close()
            if self.wires.get(peer_id) is wire:
                del self.wires[peer_id]
                self._failed(peer_id)

    def _act(self) -> None:
        for effect in self._membership.take_effects():
            match effect:
                case effects.Send() if effect.peer in self.wires:
                    self.wires[effect.peer].send(encode_frame(effect.frame))
                case effects.Dial():
                    dialled = partial(self._dialled, effect.peer)
                    self._dialler.dial(effect.peer, effect.address, self, dialled)
                case effects.Release():
                    self._dialler.release(effect.peer, self)
                case effects.NeighborUp():
                    if (peer := self._manager.peers.get(effect.peer)) is not None:
                        peer.may_replicate.set()
        self._alarm.set(self._membership.next_deadline())

    def _on_alarm(self) -> None:
        self._membership.handle_timer(now())
        self._act()
