"""Keeps the tables `stretches`, `gaps` and `forks` level with `messages`.

A whole feed is one row of `stretches`. New messages are fitted to those rows, so a feed's older
messages are read again only if it turns out to fork.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as fn

from ebt_node.pipeline import chains, frames
from ebt_node.pipeline.lake import News
from ebt_node.pipeline.parquet import File, Writer, apart_from
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import TABLES, rows_of
from ebt_node.pipeline.table import Snapshot
from ebt_node.pipeline.work import Work

# In the order of their commits, so that a job that is killed between two leaves all to be redone.
CHAIN_TABLES = ("forks", "gaps", "stretches")

_log = logging.getLogger(__name__)


class _Tables(NamedTuple):
    forks: list[File]
    gaps: list[File]
    stretches: list[File]


def catch_up(work: Work) -> None:
    lake, goal = work.lake, work.lake["messages"].snapshot().version
    while True:
        bases = {name: lake[name].snapshot() for name in CHAIN_TABLES}
        reached = lake["stretches"].mark(lake.progress_mark())
        if (reached or 0) >= goal or (news := lake.news_for(*CHAIN_TABLES)) is None:
            return
        _log.info("Looking for forks and gaps")
        is_afresh = news.has_removals or not bases["stretches"].files
        made = _of(work, news.messages.files) if is_afresh else _extended(work, bases, news)
        if all(
            _replace(work, name, bases[name], files, news)
            for name, files in zip(CHAIN_TABLES, made, strict=True)
        ):
            return


def may_hold(work: Work, messages: Snapshot, places: DataFrame) -> bool:
    """Whether the lake may have a record at one of these (feed, sequence) places."""
    table = work.lake["stretches"]
    files = table.snapshot().files
    if table.mark(work.lake.progress_mark()) != messages.version:
        return True
    held = work.read("stretches", files, "feed", "sequence", "last_sequence")
    # One span for each feed, since a feed may have as many stretches as it has new records.
    spans = places.groupBy("feed").agg(fn.expr("min(sequence) low"), fn.expr("max(sequence) high"))
    return not held.join(spans, "feed").where("sequence <= high AND last_sequence >= low").isEmpty()


def _replace(work: Work, name: str, base: Snapshot, files: Sequence[File], news: News) -> bool:
    """It commits even with no change, which stops a job with older news from coming after it."""
    add, remove = apart_from(files, base.files), apart_from(base.files, files)
    return work.commit(name, base, add, remove, news.marks)


def _of(work: Work, messages: Sequence[File]) -> _Tables:
    if not messages:
        return _Tables([], [], [])
    return _walked(work, work.read("messages", messages, *chains.LINK))


def _extended(work: Work, bases: Mapping[str, Snapshot], news: News) -> _Tables:
    if not news.files:
        return _Tables(*(list(bases[name].files) for name in CHAIN_TABLES))
    new = work.read("messages", news.files, *chains.LINK)
    made = _walked(work, new.unionByName(work.read("stretches", bases["stretches"].files)))
    if not made.forks:
        return made
    # Stretches show that a feed forks, but only its messages show where. No later message
    # moves a fork whose place is exact.
    forked, known = work.read("forks", made.forks, "feed"), work.read("forks", bases["forks"].files)
    settled = known.where("exact").selectExpr("feed", "sequence AS split")
    new = new.join(settled, "feed", "left").where("split IS NULL OR sequence <= split")
    if not (feeds := sorted(row.feed for row in frames.among(forked, new, ["feed"]).collect())):
        return made._replace(forks=list(bases["forks"].files))
    files = [file for file in news.messages.files if file.may_hold_any("feed", feeds)]
    links = work.read("messages", files, *chains.LINK).where(fn.col("feed").isin(feeds))
    others = known.where(~fn.col("feed").isin(feeds))
    return made._replace(forks=work.write("forks", others.union(chains.faults(links).forks)))


def _walked(work: Work, links: DataFrame) -> _Tables:
    parts = frames.each_partition(chains.in_order(links), partial(_write_tables, work.folder))
    return frames.joined(parts, _Tables([], [], []))


def _write_tables(folder: Place, links: frames.Batches) -> _Tables:
    forks, gaps, stretches = (Writer(folder, TABLES[name]) for name in CHAIN_TABLES)
    for chain in chains.walk(rows_of(links)):
        if chain.fork is not None:
            forks.add_row((chain.feed, *chain.fork))
        for gap in chain.gaps:
            gaps.add_row((chain.feed, *gap))
        for stretch in chain.stretches:
            stretches.add_row(stretch)
    return _Tables(forks.close(), gaps.close(), stretches.close())
