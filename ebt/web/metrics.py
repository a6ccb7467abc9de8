"""The node's figures, in Prometheus's text format."""

import heapq
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from ebt_node.node.maintenance.members import Member
from ebt_node.node.maintenance.status import PeerStanding, Status, SyncState
from ebt_node.node.node import services_of
from ebt_node.node.pubsub.service import PubSub
from ebt_node.node.wiring import Services
from ebt_node.web.bodies import NODE
from ebt_node.web.overview.members import count_states

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# A series for every member would swamp Prometheus, so only the longest silent get one.
MAX_SILENT_NAMED = 100


async def handle(request: web.Request) -> web.Response:
    node, registry = request.app[NODE], CollectorRegistry()
    services = services_of(node)
    assert services.pubsub is not None
    members = await services.members.everyone()
    registry.register(_Snapshot(services, services.pubsub, await node.status(), members))
    ProcessCollector(registry=registry)
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE})


@dataclass(eq=False)
class _Snapshot(Collector):
    """The figures of one scrape."""

    services: Services
    pubsub: PubSub
    status: Status
    members: list[Member]

    def collect(self) -> Iterator[Metric]:
        status, traffic = self.status, self.services.manager.traffic()
        behind = status.progress.total - status.progress.current
        topics, rooms = self.pubsub.counters, self.services.rooms
        unreceipted = self.services.receipt_exchange.unreceipted_in_all()
        tunnelled = sum(bool(peer.through_room) for peer in self.services.manager.peers.values())
        gauges = (
            ("feeds", "Main feeds held.", status.feeds),
            ("logs", "Named logs held.", status.logs),
            ("messages", "Messages and log entries held.", status.messages),
            ("messages_behind", "Messages that peers offer and that are still to come.", behind),
            ("entries_unreceipted", "Entries held that wait for a receipt.", unreceipted),
            ("peers", "Connected peers.", status.peers),
            ("peers_tunnelled", "Peers that are connected through a room.", tunnelled),
            ("rooms", "Rooms that this node attends.", len(rooms.attendance.attendants())),
            ("room_attendants", "Attendants of this node's room.", len(rooms.server.roll.by_id)),
            ("room_tunnels", "Tunnels that pass through this node.", rooms.server.tunnels),
            ("forks", "Feeds whose author signed two histories.", status.forks),
            ("warnings", "Matters that need the owner; `status` names them.", len(status.warnings)),
            ("topics", "Topics subscribed to or relayed.", len(self.pubsub.describe())),
            ("swarm_neighbours", "Neighbours in the swarm.", len(self.pubsub.swarm.neighbours())),
            ("store_bytes", "The store's size on disk.", self._store_bytes()),
        )
        counters = (
            ("messages_received", "Messages and entries stored from peers.", traffic.received),
            ("messages_sent", "Messages and entries sent to peers.", traffic.sent),
            ("topic_broadcasts", "Topic messages signed here.", topics.broadcast),
            ("topic_accepted", "New topic messages accepted from peers.", topics.accepted),
            ("topic_refused", "New topic messages forged, rejected or ignored.", topics.refused),
            ("topic_unsent", "Topic messages dropped for peers that read slowly.", topics.unsent),
            ("received_bytes", "TCP bytes from SSB peers.", traffic.bytes_in),
            ("sent_bytes", "TCP bytes to SSB peers.", traffic.bytes_out),
        )
        for name, text, value in gauges:
            yield GaugeMetricFamily(f"ebt_node_{name}", text, value)
        for name, text, value in counters:
            yield CounterMetricFamily(f"ebt_node_{name}", text, value)
        yield from self._by_state()

    def _by_state(self) -> Iterator[Metric]:
        """The same words as on the dashboard."""
        sync = {state: state == self.status.sync for state in get_args(SyncState)}
        yield _labelled("sync", "1 for how fetching stands.", "state", sync)
        found = Counter(peer.state for peer in self.services.status.peers())
        peers = {state: found[state] for state in get_args(PeerStanding)}
        yield _labelled("peer_states", "Peers, connected or dialled, by state.", "state", peers)
        yield _labelled("members", "Members by state.", "state", count_states(self.members))
        silent = [(one.last_contact or 0, one.id) for one in self.members if one.state == "silent"]
        longest = {id: time.time() - at for at, id in heapq.nsmallest(MAX_SILENT_NAMED, silent)}
        yield _labelled("member_silent_seconds", "The longest silences.", "member", longest)

    def _store_bytes(self) -> int:
        total, home = 0, self.services.opened.home
        for file in home.path.glob(f"{home.store.name}*") if home else ():
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total


def _labelled(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"ebt_node_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
