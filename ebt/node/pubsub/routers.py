"""The two kinds of driver: for the routers that speak libp2p's RPCs, and for episub."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from ebt_node.broadcast.episub.router import DialAddress, Episub
from ebt_node.broadcast.floodsub import Floodsub, Randomsub
from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.broadcast.outbox import ENVELOPE_BYTES
from ebt_node.broadcast.router import Connect, Effect, Hangup
from ebt_node.config.pubsub_settings import TopicSettings
from ebt_node.errors import InvalidInputError, NotFoundError
from ebt_node.netproto.episub.codec import decode_frame, encode_frame
from ebt_node.netproto.episub.frames import Contact, Frame, Gossip
from ebt_node.netproto.libp2p.rpc import decode_rpc, encode_rpc
from ebt_node.netproto.pubsub import Control, IHave, IWant, PeerInfo, Rpc, TopicMessage
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.pubsub.dialling import MemberDialler
from ebt_node.node.pubsub.driver import RouterDriver, RouterHost
from ebt_node.node.pubsub.wires import Wire
from ebt_node.node.runtime import now

# In peer exchange, the record of an SSB peer is its address as text.
SSB_RECORD = b"net:"


class RpcDriver(RouterDriver[Rpc]):
    """Drives gossipsub, or another router that speaks libp2p's RPCs."""

    def __init__(
        self,
        settings: TopicSettings,
        author: bytes,
        host: RouterHost,
        on_suggestion: Callable[[PeerInfo, Wire], object],
    ) -> None:
        self._pubsub = _rpc_router(settings, author)
        super().__init__(self._pubsub, host)
        self._on_suggestion = on_suggestion
        self._max_message_bytes = settings.gossipsub.max_frame_bytes - ENVELOPE_BYTES

    def pass_on(self, messages: Sequence[TopicMessage]) -> None:
        """Episub's frames can hold more than ours, and `publish` would raise at such a message."""
        self.publish([message for message in messages if message.size <= self._max_message_bytes])

    def greet(self, peer: str) -> None:
        """Our stream to the peer is new."""
        self._pubsub.greet(peer)
        self._act()

    def rate(self, names: Sequence[str], score: float) -> None:
        """Set the app's score of the one peer that has these names."""
        if type(score) not in (int, float):
            raise InvalidInputError(f"the score must be a number, not {score!r}")
        if not isinstance(self.router, Gossipsub):
            raise InvalidInputError("only gossipsub scores its peers; choose that router")
        if self.wires.keys().isdisjoint(names):
            raise NotFoundError(f"{names[0]} has no gossipsub link with this node; see `peers`")
        for name in self.wires.keys() & names:
            self.router.set_app_score(name, score)

    def _receive(self, wire: Wire, packets: list[bytes]) -> None:
        """A run of frames that hold only messages is one event for the router."""
        at, receive = now(), self.router.receive
        run: list[TopicMessage] = []
        for rpc in wire.decode(decode_rpc, packets):
            wire.count(received=len(rpc.messages))
            if rpc.control is None and not rpc.subscriptions:
                run += rpc.messages
                continue
            if run:
                receive(wire.peer, Rpc((), run), at)
                run = []
            if rpc.control is not None and wire.dialect is not None:
                rpc.control = wire.dialect.heard(rpc.control)
            receive(wire.peer, rpc, at)
        if run:
            receive(wire.peer, Rpc((), run), at)

    def _encode(self, frame: Rpc) -> list[bytes]:
        return [encode_rpc(frame)]

    def _count_messages(self, frame: Rpc) -> int:
        return len(frame.messages)

    def _filtered(self, frame: Rpc, keep: Callable[[TopicMessage], bool]) -> Rpc | None:
        """Drops the IHAVEs of the other messages too, since a peer penalises a broken offer."""

        def is_offered(id: bytes) -> bool:
            return (message := self._pubsub.cached(id)) is None or keep(message)

        if (control := frame.control) is not None:
            notes = [IHave(one.topic, list(filter(is_offered, one.ids))) for one in control.ihave]
            control = replace(control, ihave=[one for one in notes if one.ids])
        messages = list(filter(keep, frame.messages))
        rest = Rpc(frame.subscriptions, messages, control)
        return rest if messages or control or frame.subscriptions else None

    def _connect(self, effect: Effect[str, Rpc], speaker: Wire | None) -> None:
        # `Dial` is only ever for a direct peer, and the dial scheduler keeps those connected.
        if isinstance(effect, Connect) and speaker is not None:
            self._on_suggestion(effect.info, speaker)

    def _adapt(self, frame: Rpc, packets: list[bytes], wire: Wire) -> list[bytes]:
        control = frame.control
        if control is None:
            return packets
        if any(prune.peers for prune in control.prune):
            prunes = [replace(one, peers=_reachable(one.peers, wire)) for one in control.prune]
            control = replace(control, prune=prunes)
        if wire.dialect is not None and not wire.dialect.is_plain:
            control, whole = wire.dialect.said(control)
            if whole:
                asyncio.get_running_loop().call_soon(self._send_whole, wire, whole)
        return (
            packets if control is frame.control else self._encode(replace(frame, control=control))
        )

    def _send_whole(self, wire: Wire, ids: list[bytes]) -> None:
        self.router.receive(wire.peer, Rpc(control=Control(iwant=[IWant(ids)])), now())
        self._act()

    def _without_messages(self, frame: Rpc, wire: Wire) -> list[bytes]:
        rest = replace(frame, messages=())
        return [] if rest == Rpc() else self._adapt(rest, self._encode(rest), wire)


class EpisubDriver(RouterDriver[Frame]):
    """Drives episub, which makes its own connections."""

    def __init__(
        self, settings: TopicSettings, me: Contact, host: RouterHost, dialler: MemberDialler
    ) -> None:
        self._episub = Episub(me, Random(), settings.episub, validate=True)
        super().__init__(self._episub, host)
        self._dialler = dialler

    def seek(self, topic: str) -> None:
        self._episub.seek(topic, now())
        self._act()

    def _receive(self, wire: Wire, packets: list[bytes]) -> None:
        at = now()
        for frame in wire.decode(decode_frame, packets):
            self.router.receive(wire.peer, self._dialler.vet(frame, wire.peer, wire.host), at)

    def _encode(self, frame: Frame) -> list[bytes]:
        return encode_frame(frame)

    def _count_messages(self, frame: Frame) -> int:
        return len(frame.messages) if isinstance(frame, Gossip) else 0

    def _filtered(self, frame: Frame, keep: Callable[[TopicMessage], bool]) -> Frame | None:
        if not isinstance(frame, Gossip):
            return frame
        messages = list(filter(keep, frame.messages))
        return replace(frame, messages=messages) if messages else None

    def _connect(self, effect: Effect[str, Frame], speaker: Wire | None) -> None:
        if isinstance(effect, DialAddress):
            dialled = partial(self._dialled, effect.peer)
            self._dialler.dial(effect.peer, effect.address, self, dialled)
        elif isinstance(effect, Hangup):
            self._dialler.release(effect.peer, self)

    def _dialled(self, peer_id: str, peer: SsbPeer | None) -> None:
        """A new connection reports itself, once its stream for topics is open."""
        if peer is None and peer_id not in self.wires:
            self.router.peer_down(peer_id, now())
            self._act()

    def claim(self, peer_id: str) -> bool:
        """Take over a connection that the swarm is done with, if episub uses it."""
        claimed = self._episub.claim(peer_id, now())
        self._act()
        return claimed


def _rpc_router(settings: TopicSettings, author: bytes) -> Floodsub[str]:
    """An episub node speaks gossipsub with the peers that lack episub."""
    gossipsub = settings.gossipsub
    if settings.router == "floodsub":
        return Floodsub(gossipsub, validate=True, author=author)
    if settings.router == "randomsub":
        return Randomsub(Random(), gossipsub.d, gossipsub, validate=True, author=author)
    if settings.router == "meshsub":
        gossipsub = replace(gossipsub, d_lazy=0, gossip_factor=0)
    direct = [addresses[0].id for addresses in settings.direct]
    return Gossipsub(Random(), gossipsub, validate=True, author=author, direct=direct)


def _reachable(peers: Sequence[PeerInfo], wire: Wire) -> list[PeerInfo]:
    """A peer is told only of those that it can reach by the transport that it uses."""
    return [one for one in peers if one.record and one.record.startswith(SSB_RECORD) == wire.is_ssb]
