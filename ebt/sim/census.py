"""The shape of an overlay, from the active views of its living nodes."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

Graph = Mapping[int, Collection[int]]


@dataclass(frozen=True, slots=True)
class Census:
    """A snapshot of who is whose neighbour, with the measures of that graph."""

    # Only what both ends hold counts as a link.
    links: Graph
    components: int
    largest_component: int
    # Entries for a living peer that does not return them, and for a dead one.
    one_sided: int
    dead: int

    @property
    def degrees(self) -> dict[int, int]:
        """How many nodes have each number of links."""
        return dict(sorted(Counter(map(len, self.links.values())).items()))

    @property
    def is_sound(self) -> bool:
        return self.components == 1 and not self.one_sided and not self.dead

    def clustering(self) -> float:
        """The share of a node's pairs of neighbours that are linked, as a mean over nodes."""
        return fmean(
            fmean([b in self.links[a] for a, b in combinations(peers, 2)] or [0])
            for peers in self.links.values()
        )

    def mean_path(self, starts: Collection[int]) -> float:
        """The mean hops from these nodes to the others that they can reach."""
        hops = [n for start in starts for n in _hops_from(start, self.links).values() if n]
        return fmean(hops or [0])


def take_census(views: Graph) -> Census:
    links = {
        node: [peer for peer in view if node in views.get(peer, ())] for node, view in views.items()
    }
    dead = sum(peer not in views for view in views.values() for peer in view)
    one_sided = sum(map(len, views.values())) - dead - sum(map(len, links.values()))
    unvisited, sizes = set(links), []
    while unvisited:
        component = _hops_from(unvisited.pop(), links)
        unvisited.difference_update(component)
        sizes.append(len(component))
    return Census(links, len(sizes), max(sizes, default=0), one_sided, dead)


def _hops_from(start: int, links: Graph) -> dict[int, int]:
    hops, queue = {start: 0}, [start]
    for node in queue:
        for peer in links[node]:
            if peer not in hops:
                hops[peer] = hops[node] + 1
                queue.append(peer)
    return hops
