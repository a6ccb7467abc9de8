"""Forks, gaps and broken chains among verified messages, and the part of each feed before them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame

from ebt_node.pipeline.frames import Batches, for_spark
from ebt_node.pipeline.schemas import FLAG, NUMBER, TABLES, TEXT, Row, batches, columns, rows_of
from ebt_node.storage.keys import ids

# A record, or a stretch of records that follow one another, with the id of the last.
LINK = TABLES["stretches"].schema.names

_FAULT = columns(feed=TEXT, split=NUMBER, exact=FLAG, first=NUMBER, last=NUMBER, stop=NUMBER)


@dataclass(slots=True)
class Chain:
    """How one feed's records fit together."""

    feed: str
    # Rows of the table `stretches`: each is as long as it can be.
    stretches: list[Row] = field(default_factory=list)
    # The missing ranges, first to last.
    gaps: list[tuple[int, int]] = field(default_factory=list)
    # Where its histories first differ, and whether two records there have one predecessor. If
    # not, it is a broken chain: the split is there or earlier.
    fork: tuple[int, bool] | None = None
    # Its one known chain ends before this sequence. A log may start anywhere.
    stop: int | None = None

    def split(self, sequence: int, exact: bool) -> None:
        """Past the first split a neighbour may be of the other branch, so only that is kept."""
        if self.fork is None or (sequence, not exact) < (self.fork[0], not self.fork[1]):
            self.fork = sequence, exact


class Faults(NamedTuple):
    """As the tables of these names, and the (feed, stop) of each feed with either."""

    forks: DataFrame
    gaps: DataFrame
    stops: DataFrame


def in_order(links: DataFrame) -> DataFrame:
    """As `walk` needs them."""
    return links.select(*LINK).repartition("feed").sortWithinPartitions("feed", "sequence")


def walk(links: Iterable[Row]) -> Iterator[Chain]:
    return (_chain(feed, its) for feed, its in groupby(links, itemgetter(0)))


def faults(messages: DataFrame) -> Faults:
    found = in_order(messages).mapInArrow(_fault_batches, for_spark(_FAULT)).localCheckpoint()
    return Faults(
        found.where("split IS NOT NULL").selectExpr("feed", "split AS sequence", "exact"),
        found.where("first IS NOT NULL").select("feed", "first", "last"),
        found.where("stop IS NOT NULL").select("feed", "stop"),
    )


def unbroken(messages: DataFrame, found: Faults) -> DataFrame:
    """What a node may hold: each feed up to its first gap or split."""
    kept = messages.join(found.stops, "feed", "left").where("stop IS NULL OR last_sequence < stop")
    return kept.drop("stop")


def _chain(feed: str, links: Iterable[Row]) -> Chain:
    """Compares neighbours as the node's `forks.conflict` does."""
    chain = Chain(feed)
    start: Row = ()  # The first link of the present stretch.
    before: Row = (feed, 0, 0, None, None)
    # How far the links with lower sequences reach, where the last of them starts, and how far all.
    reached = parent = farthest = 0
    for link in links:
        _, sequence, last, _, previous = link
        is_twin = sequence == before[1]
        if not is_twin:
            reached, parent = farthest, before[1]
        farthest = max(farthest, last)
        if start and sequence == reached + 1 == before[2] + 1 and previous == before[3]:
            before = link
            continue
        if start:
            chain.stretches.append((feed, start[1], before[2], before[3], start[4]))
        if is_twin and previous == before[4]:
            chain.split(sequence, True)
        elif sequence == reached + 1 and (is_twin or previous != before[3]):
            chain.split(parent, False)
        elif is_twin or sequence <= reached:
            chain.split(sequence, False)
        elif sequence > reached + 1:
            chain.gaps.append((reached + 1, sequence - 1))
        if chain.stop is None and (chain.fork or start or (chain.gaps and ids.is_main_feed(feed))):
            chain.stop = sequence
        start = before = link
    chain.stretches.append((feed, start[1], before[2], before[3], start[4]))
    return chain


def _fault_batches(source: Batches) -> Iterator[pa.RecordBatch]:
    return batches((row for chain in walk(rows_of(source)) for row in _fault_rows(chain)), _FAULT)


def _fault_rows(chain: Chain) -> Iterator[Row]:
    if chain.stop is not None:
        yield chain.feed, *(chain.fork or (None, None)), None, None, chain.stop
    for gap in chain.gaps:
        yield chain.feed, None, None, *gap, None
