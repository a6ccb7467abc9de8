"""The public `Node`. Each file here holds the methods for one subject, and no machinery."""

from ebt_node.node.api.archives import Archives
from ebt_node.node.api.care import Care
from ebt_node.node.api.moving import Moving
from ebt_node.node.api.network import Network
from ebt_node.node.api.private import Private
from ebt_node.node.api.publishing import Publishing
from ebt_node.node.api.reading import Reading
from ebt_node.node.api.reloading import Reloading
from ebt_node.node.api.topics import Topics


class Node(Reloading, Topics, Moving, Care, Network, Archives, Private, Publishing, Reading):
    """One peer: an identity, the feeds that it holds, and its connections.

    Use it as `async with Node(home) as node`. docs/library.md describes every method.
    """
