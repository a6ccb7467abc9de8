"""The validity rule of named logs, over blocks that come in any order and on any branch."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame

from ebt_node.pipeline.frames import for_spark
from ebt_node.pipeline.schemas import TEXT, batches, columns, rows_of
from ebt_node.storage.formats.seals import covered_ids

LINKS = ("feed", "sequence", "last_sequence", "id", "previous", "size", "sealed")
_COVERED = columns(id=TEXT)


def covered(blocks: DataFrame) -> DataFrame:
    """The ids of the unsealed blocks for which a sealed descendant is near enough to vouch."""
    links = blocks.select(*LINKS)
    unsealed = links.where(~links.sealed)
    parents = unsealed.selectExpr("id AS previous")
    # The way to the nearest seal leads over unsealed blocks alone, so no other block matters.
    seals = links.where(links.sealed).join(parents, "previous", "left_semi")
    chains = unsealed.unionByName(seals).repartition("feed")
    newest_first = chains.sortWithinPartitions("feed", chains.sequence.desc())
    return newest_first.mapInArrow(_covered_batches, for_spark(_COVERED))


def _covered_batches(source: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return batches(zip(covered_ids(rows_of(source))), _COVERED)
