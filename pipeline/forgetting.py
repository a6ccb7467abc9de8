"""Makes tombstones of what `forget` names, and of what authors have trimmed."""

from collections.abc import Iterable, Mapping, Sequence

from pyspark.sql import SparkSession
from pyspark.sql import functions as fn

from ebt_node.pipeline import erasing
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import File, Writer
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.schemas import TABLES, claimed_time
from ebt_node.pipeline.table import storage_errors
from ebt_node.pipeline.tombstones import Tombstone
from ebt_node.pipeline.work import Work
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import trims
from ebt_node.storage.keys import ids


def forget(
    spark: SparkSession, lake: Location, feed: str, log: str | None = None
) -> dict[str, int]:
    """Delete an author's feed with its logs, or one log, and keep it out of later ingests."""
    opened, stone = Lake.existing(lake), tombstone_for(feed, log)

    def note(work: Work) -> dict[str, int]:
        counts = {name: _rows_of(work, name, stone) for name in ("messages", "entries")}
        while not _add(work, [stone]):
            pass
        return counts

    counts = erasing.run(spark, opened, note)
    erasing.finish(spark, opened)
    return counts


def tombstone_for(feed: str, log: str | None) -> Tombstone:
    author = ids.parse_feed_id(feed)
    return Tombstone(*ids.split_key(author if log is None else ids.log_key(author, log)))


def note_trims(work: Work) -> None:
    """Make a tombstone of each signed trim that has come since this last ran."""
    while True:
        work.lake["forgotten"].snapshot()
        if (news := work.lake.news_for("forgotten")) is None:
            return
        stones = _trims(work, news.files, news.messages.files) if news.files else []
        if _add(work, stones, news.marks):
            return


def _rows_of(work: Work, name: str, stone: Tombstone) -> int:
    files = [one for one in work.lake.files(name) if one.may_hold_any("author", [stone.author])]
    rows = work.read(name, files, "author", "log").where(fn.col("author") == stone.author)
    return (rows if stone.log is None else rows.where(fn.col("log") == stone.log)).count()


def _add(work: Work, stones: Iterable[Tombstone], marks: Mapping[str, int] | None = None) -> bool:
    """The table is written whole. False if another job got in the way."""
    base, wanted = work.lake["forgotten"].snapshot(), work.tombstones.plus(stones)
    if wanted == work.tombstones.stones:
        return not marks or work.commit("forgotten", base, marks=marks)
    writer = Writer(work.folder, TABLES["forgotten"])
    with storage_errors(work.lake.place):
        for stone in wanted:
            writer.add_row(stone)
        return work.commit("forgotten", base, writer.close(), base.files, marks)


def _trims(work: Work, files: Sequence[File], everything: Sequence[File]) -> list[Tombstone]:
    """As on a node, a trim covers only older blocks, unless it names the block at which it cuts."""
    rows = work.read("messages", files, "type", "text").where(fn.col("type") == trims.TYPE)
    found: dict[tuple[str, int, str | None], int] = {}
    for message in (canonical.loads(row.text) for row in rows.select("text").toLocalIterator()):
        if trim := trims.read(message["author"], message["content"]):
            cut = trim.log, trim.before - 1, message["content"].get("previous")
            found.setdefault(cut, claimed_time(message["timestamp"]) or 0)
    if not found:
        return []
    logs = sorted({log for log, _, _ in found})
    near = [file for file in everything if file.may_hold_any("feed", logs)]
    blocks = work.read("messages", near, "feed", "last_sequence", "id")
    held = set(map(tuple, blocks.where(fn.col("id").isin([id for *_, id in found])).collect()))
    return [
        Tombstone(*ids.split_key(cut[0]), cut[1] + 1, None if cut in held else time)
        for cut, time in found.items()
    ]
