"""The part of the follow graph around one feed, cut down to a size that can be drawn."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW, UNFOLLOW

RINGS = 3
# The first ring leaves at least two thirds of the places to the rings behind it.
FIRST_RING_SHARE = 3
EDGES_A_FEED = 8


@dataclass(frozen=True, slots=True)
class Graph:
    """Feeds, and the follows and blocks among them."""

    # The centre comes first. The other fields refer to feeds by their place in this list.
    feeds: list[str]
    # The feed through which each was reached. None for the centre.
    parents: list[int | None]
    # Pairs of an author and a contact.
    follows: list[list[int]]
    blocks: list[list[int]]
    # The limit left feeds out.
    partial: bool


def around(edges: Mapping[str, Mapping[str, int]], centre: str, limit: int) -> Graph:
    places, partial = {centre: 0}, False
    parents: list[int | None] = [None]
    ring = [centre]
    for depth in range(RINGS):
        room = limit if depth else min(limit, 1 + max(1, limit // FIRST_RING_SHARE))
        # The feeds of a ring take turns, so that one with many follows does not fill the picture.
        turns, ring = deque((author, iter(edges.get(author, {}).items())) for author in ring), []
        while turns:
            author, contacts = turn = turns.popleft()
            new = next(((c, e) for c, e in contacts if e != UNFOLLOW and c not in places), None)
            if new is None:
                continue
            if len(places) >= room:
                partial = True
                break
            places[new[0]] = len(places)
            parents.append(places[author])
            if new[1] == FOLLOW:
                ring.append(new[0])
            turns.append(turn)

    def pairs(kind: int) -> list[list[int]]:
        found = (
            [place, places[contact]]
            for author, place in places.items()
            if (said := edges.get(author))
            for contact in places
            if said.get(contact) == kind and contact != author
        )
        return list(islice(found, limit * EDGES_A_FEED))

    return Graph(list(places), parents, pairs(FOLLOW), pairs(BLOCK), partial)
