"""The `Node` that the package exports. `attach` needs the client, which lies above the node."""

from ebt_node.client.attached import AttachedNode
from ebt_node.node import node
from ebt_node.node.arguments import FilePath


class Node(node.Node):
    """One peer: an identity, the feeds that it holds, and its connections.

    Use it as `async with Node(home) as node`. docs/reference/library.md describes every method.
    """

    @staticmethod
    def attach(home: FilePath) -> AttachedNode:
        """The same methods, on the `serve` that runs in `home`. Use it with `async with`."""
        return AttachedNode(home)
