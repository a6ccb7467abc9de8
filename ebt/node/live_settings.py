"""The settings that can change while a node runs: by a reload, or by an invite."""

from dataclasses import dataclass, replace

from ebt_node.config.settings import Config
from ebt_node.errors import NetworkError
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.node.discovery.pubs import PubDirectory
from ebt_node.node.peers.gater import AccessRules
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.ssb import Upgrader
from ebt_node.node.replication.scheduler_driver import SchedulerDriver


@dataclass(slots=True)
class LiveSettings:
    """Passes each change to the service that it bears on. `config` is what is in force."""

    config: Config
    upgrader: Upgrader
    gater: AccessRules
    manager: ConnectionManager
    scheduling: SchedulerDriver
    pubs: PubDirectory

    async def set_lists(self, new: Config) -> None:
        """Take `allow` and `members_of`. One may replace the other with no open moment."""
        if new.allow is not None:
            self._set_allow(new.allow)
        await self.scheduling.set_members_of(new.members_feed(self.upgrader.identity.id))
        self.config = replace(self.config, members_of=new.members_of)
        self._set_allow(new.allow)

    async def set_network(self, new: Config) -> None:
        """Take all that an invite sets."""
        self.scheduling.set_hops(new.hops)
        await self.set_lists(new)
        if (caps := parse_caps(new.caps)) != self.upgrader.caps:
            self.upgrader.caps, self.gater.is_private = caps, new.on_private_network
            for peer in self.manager.peers.values():
                peer.connection.abort(NetworkError("this node has joined another network"))
        pub = replace(
            self.config.pub, dial_pubs=new.pub.dial_pubs, private_pubs=new.pub.private_pubs
        )
        self.pubs.set_settings(pub)
        self.config = replace(self.config, caps=new.caps, hops=new.hops, pub=pub)

    def _set_allow(self, allow: tuple[str, ...] | None) -> None:
        self.config = replace(self.config, allow=allow)
        self.gater.set_allow(allow)
