"""A fuzz target is a function of bytes that may raise only our own errors."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ebt_node.errors import EbtError
from tests.support.ssb_wire import pieces


class Target(NamedTuple):
    group: str
    parse: Callable[[bytes], object]
    # Sound inputs, from which the fuzzer sets out.
    seeds: tuple[bytes, ...]

    def run(self, data):
        """The refusal, or None if the data was taken."""
        try:
            self.parse(data)
        except EbtError as error:
            return error


TARGETS: dict[str, Target] = {}


def target(group, *seeds):
    def register(parse):
        encoded = (seed.encode() if isinstance(seed, str) else seed for seed in seeds)
        TARGETS[parse.__name__] = Target(group, parse, tuple(encoded))
        return parse

    return register


def text(data):
    """As Python reads a command's arguments: a stray byte becomes a lone surrogate."""
    return data.decode(errors="surrogateescape")


def each(value, *parsers):
    """One parser's refusal does not spare the next."""
    for parse in parsers:
        with suppress(EbtError):
            parse(value)


def however_split(read, data):
    """`read(chunks)` gives the same result, or the same error, for the whole and for pieces.

    A file's form is told from its first piece, so that one is never tiny.
    """
    dice = random.Random(data)
    cuts = [dice.randint(min(len(data), 12), len(data)) for _ in range(dice.randrange(1, 9))]
    whole, split = (_outcome(read, chunks) for chunks in ([data], pieces(data, cuts)))
    # Python's decoder gives up on a whole buffer, so how much it read first depends on the cuts.
    is_damaged = all("text is damaged" in one or one.startswith("error") for one in (whole, split))
    assert whole == split or (is_damaged and "text is damaged" in whole + split), (
        f"cut at {sorted(cuts)}"
    )


def _outcome(read, chunks):
    try:
        return repr(read([chunk for chunk in chunks if chunk]))
    except EbtError as error:
        return f"error: {error}"


class Trickle:
    """A pipe that delivers these chunks."""

    def __init__(self, chunks):
        self._chunks = iter(chunks)
        self._left = b""

    def read(self, size):
        chunk = self._left or next(self._chunks, b"")
        self._left = chunk[size:]
        return chunk[:size]
