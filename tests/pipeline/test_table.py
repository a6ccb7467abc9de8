"""Commits, statistics and cleaning, on a disk and on S3. They need no Spark."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, TableFeatures
from deltalake.exceptions import CommitFailedError

from ebt_node import InvalidInputError, pipeline
from ebt_node.pipeline import parquet
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.schemas import TABLES, batches
from tests.pipeline.corpus import delta, table

pytestmark = [pytest.mark.slow, pytest.mark.lowest, pytest.mark.xdist_group("s3")]
HOUR = 3600 * 10**6


def entry_files(lake, rows):
    """`rows` are each an author's number and an hour."""
    full = (
        (f"@{author:02}", "log", hour, hour * HOUR, "1" * 90, None, "%") for author, hour in rows
    )
    layout = TABLES["entries"]
    return parquet.write(batches(full, layout.schema), lake.place / "_work" / "0-test", layout)


def test_of_two_commits_from_one_snapshot_only_one_holds(anywhere):
    def commit(number):
        lake = Lake(anywhere)
        base = lake["entries"].snapshot()._replace(version=0)
        return lake["entries"].commit(base, entry_files(lake, [(number, 1)]))

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(commit, range(4))) == [False, False, False, True]
    assert len(table(anywhere, "entries")) == 1


def test_a_commit_whose_answer_was_lost_is_not_made_again(tmp_path, monkeypatch):
    write, lake = DeltaTable.create_write_transaction, Lake(tmp_path)

    def refused_when_sent_again(*given, **options):
        write(*given, **options)
        raise CommitFailedError("that version exists")

    monkeypatch.setattr(DeltaTable, "create_write_transaction", refused_when_sent_again)
    assert lake["entries"].commit(lake["entries"].snapshot(), entry_files(lake, [(1, 1)]))
    lake["entries"].discard_copies()
    assert len(table(tmp_path, "entries")) == 1


def test_cleaning_under_a_job_never_has_it_commit_a_deleted_file(tmp_path, monkeypatch):
    lake, write = Lake(tmp_path), DeltaTable.create_write_transaction

    def cleaned_first(*given, **options):
        monkeypatch.undo()
        assert pipeline.clean(tmp_path, keep_hours=0)["files_removed"] == 1
        write(*given, **options)

    with lake.workspace(0) as folder:
        layout, entries = TABLES["entries"], lake["entries"]
        files = parquet.write(
            parquet.read(entry_files(lake, [(1, 1)]), layout.schema.names), folder, layout
        )
        monkeypatch.setattr(DeltaTable, "create_write_transaction", cleaned_first)
        assert not entries.commit(entries.snapshot(), files)
        assert entries.commit(entries.snapshot(), files)
    assert len(table(tmp_path, "entries")) == 1


def test_a_job_that_slept_while_the_log_was_shortened_misses_no_commit(tmp_path):
    sleeper, lake = Lake(tmp_path), Lake(tmp_path)
    lake["entries"].create()
    asleep = sleeper["entries"].snapshot()
    for hour in range(21):
        lake["entries"].commit(lake["entries"].snapshot(), entry_files(lake, [(1, hour)]))
    for file in tmp_path.glob("entries/_delta_log/*"):
        os.utime(file, (0, 0))
    pipeline.clean(tmp_path)
    assert len(list(tmp_path.glob("entries/_delta_log/*.json"))) < 5
    assert not sleeper["entries"].commit(asleep, entry_files(sleeper, [(2, 0)]))
    assert len(sleeper.files("entries")) == len(Lake(tmp_path).files("entries")) == 21
    assert sleeper["entries"].at(1) is None


def test_a_query_by_feed_or_time_skips_most_files(anywhere, monkeypatch):
    monkeypatch.setattr(parquet, "RUN_BYTES", 400_000)
    monkeypatch.setattr(parquet, "FILE_BYTES", 130_000)
    lake = Lake(anywhere)
    files = entry_files(lake, ((author, hour) for hour in range(256) for author in range(64)))
    assert lake["entries"].commit(lake["entries"].snapshot(), files) and len(files) == 16

    files, late = Lake(anywhere).files("entries"), datetime.fromtimestamp(200 * 3600, UTC)
    assert sum(file.may_hold("author", "@20", "@20") for file in files) == 4
    assert sum(file.may_hold("timestamp", 200 * HOUR, None) for file in files) == 4
    other = delta(anywhere, "entries")
    assert len(other.file_uris(file_pruning_predicate="author = '@20'")) == 4
    assert len(other.file_uris(file_pruning_predicate=[("timestamp", ">=", late)])) == 4
    wanted = [("author", "=", "@20"), ("timestamp", ">=", late), ("value", "!=", "")]
    assert other.to_pyarrow_dataset().count_rows(pq.filters_to_expression(wanted)) == 56
    # These files are sorted already.
    assert pipeline.compact(anywhere) == {"files_before": 16, "files_after": 16}


def test_what_another_tool_deletes_is_gone_or_the_table_is_refused(tmp_path):
    lake = Lake(tmp_path)
    lake["entries"].commit(lake["entries"].snapshot(), entry_files(lake, [(1, 1), (2, 1)]))
    delta(tmp_path, "entries").delete("author = '@01'")
    [batch] = parquet.read(lake.files("entries"), ["author"])
    assert batch["author"].to_pylist() == ["@02"]
    delta(tmp_path, "entries").alter.add_feature(TableFeatures.DeletionVectors, True)
    with pytest.raises(
        InvalidInputError, match="deletionVectors, which the pipeline would misread"
    ):
        lake.files("entries")
