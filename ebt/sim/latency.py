"""One-way delays between nodes. A pair keeps its delay, both ways, for the whole run."""

from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from math import asin, cos, dist, pi, radians, sin
from random import Random

Latency = Callable[[int, int], float]

# Latitude and longitude.
_CITIES = {
    "San Francisco": (38, -122),
    "Chicago": (42, -88),
    "New York": (41, -74),
    "São Paulo": (-24, -47),
    "London": (52, 0),
    "Frankfurt": (50, 9),
    "Johannesburg": (-26, 28),
    "Mumbai": (19, 73),
    "Singapore": (1, 104),
    "Tokyo": (36, 140),
    "Sydney": (-34, 151),
}
_SCATTER_DEGREES = 4


def uniform(seed: int, low: float, high: float) -> Latency:
    """Each pair draws its delay evenly from `low` to `high` seconds."""

    def between(a: int, b: int) -> float:
        # A hash stands in for a table of all pairs.
        digest = blake2b(b"%d %d %d" % (seed, min(a, b), max(a, b)), digest_size=4).digest()
        return low + (high - low) * int.from_bytes(digest) / 2**32

    return between


def by_place(seed: int, low: float, high: float) -> Latency:
    """Nodes lie round cities. The delay grows from `low` next door to `high` at the antipode."""

    @cache
    def place(node: int) -> tuple[float, float, float]:
        random = Random(f"{seed} place {node}")
        city = random.choice(list(_CITIES.values()))
        north, east = (radians(random.gauss(degrees, _SCATTER_DEGREES)) for degrees in city)
        return cos(north) * cos(east), cos(north) * sin(east), sin(north)

    def between(a: int, b: int) -> float:
        angle = 2 * asin(min(1, dist(place(a), place(b)) / 2))
        return low + (high - low) * angle / pi

    return between


LATENCY_MODELS: dict[str, Callable[[int, float, float], Latency]] = {
    "uniform": uniform,
    "place": by_place,
}
