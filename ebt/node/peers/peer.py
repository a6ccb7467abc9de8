"""One connected SSB peer, as the node's services see it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ebt_node.netproto.ssb.address import Address
from ebt_node.netproto.ssb.connection import CallHandler, Connection, StreamHandler
from ebt_node.node.waiting import Tasks


class Traffic(NamedTuple):
    # Messages and log entries.
    received: int = 0
    sent: int = 0
    # TCP bytes.
    bytes_in: int = 0
    bytes_out: int = 0

    def plus(self, *others: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(self, *others, strict=True)))


@dataclass(eq=False)
class Peer:
    connection: Connection
    # Where we dialled it; None if it dialled us.
    address: Address | None
    # The methods that it may call, by dotted name.
    calls: dict[str, CallHandler] = field(default_factory=dict)
    streams: dict[str, StreamHandler] = field(default_factory=dict)
    # Cancelled when the connection ends.
    tasks: Tasks = field(default_factory=Tasks)
    # Set unless we dialled it only in passing, as for a swarm's ping. Replication waits for it.
    lasting: asyncio.Event = field(default_factory=asyncio.Event)
    # Seconds since 1970.
    since: float = field(default_factory=time.time)
    # Messages and log entries that we stored from it, and that we sent it.
    received: int = 0
    sent: int = 0
    # Counts other work that a sync takes as progress, such as the pieces of a blob.
    steps: int = 0
    # The id that it goes by, if several peers share its key, as those of one invite do.
    alias: str | None = None

    @property
    def id(self) -> str:
        return self.alias or self.connection.remote_id

    def traffic(self) -> Traffic:
        connection = self.connection
        return Traffic(self.received, self.sent, connection.bytes_in, connection.bytes_out)


# Called with each new peer, before anything is read from it, to add methods and to start tasks.
Service = Callable[[Peer], object]
