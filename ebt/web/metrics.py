"""The node's figures, in Prometheus's text format."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from ebt_node.node.maintenance.status import Status
from ebt_node.node.node import services_of
from ebt_node.node.pubsub.service import PubSub
from ebt_node.node.wiring import Services
from ebt_node.web.bodies import NODE

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def handle(request: web.Request) -> web.Response:
    node, registry = request.app[NODE], CollectorRegistry()
    services = services_of(node)
    assert services.pubsub is not None
    registry.register(_Snapshot(services, services.pubsub, await node.status()))
    ProcessCollector(registry=registry)
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE})


@dataclass(eq=False)
class _Snapshot(Collector):
    """The figures of one scrape."""

    services: Services
    pubsub: PubSub
    status: Status

    def collect(self) -> Iterator[Metric]:
        status, traffic = self.status, self.services.manager.traffic()
        behind = status.progress.total - status.progress.current
        topics = self.pubsub.counters
        gauges = (
            ("feeds", "Main feeds held.", status.feeds),
            ("logs", "Named logs held.", status.logs),
            ("messages", "Messages and log entries held.", status.messages),
            ("messages_behind", "Messages that peers offer and that are still to come.", behind),
            ("peers", "Connected peers.", status.peers),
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

    def _store_bytes(self) -> int:
        total, home = 0, self.services.opened.home
        for file in home.path.glob(f"{home.store.name}*") if home else ():
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total
