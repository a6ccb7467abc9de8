"""Follow graphs from plain dicts."""

from ebt_node.replication.graph import FollowGraph
from ebt_node.storage.feeds.edges import Edges

# A budget that no test's graph uses up.
ALL = 1 << 30


def settled_graph(own_id, hops, edges, members_of=None):
    compact = {author: Edges.of(said) for author, said in edges.items()}
    graph = FollowGraph(own_id, hops, compact, members_of)
    graph.settle(ALL)
    return graph
