"""Live topics, swarms and libp2p peers."""

from ebt_node.node.api.network import Network


class Topics(Network):
    pass
