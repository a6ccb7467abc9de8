"""What SSB clients expect of a pub: invites, blobs and private messages."""

from ebt_node.node.api.network import Network


class Pub(Network):
    pass
