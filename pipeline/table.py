"""One Delta table. Nothing locks it: a commit holds only if none has come since its snapshot."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError
from deltalake.transaction import AddAction, RemoveAction

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.pipeline.parquet import FULL, Bounds, File
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import TABLES, TIME, UNIX_EPOCH, values_of

# The mark of a commit after which files that no commit had named are deleted.
CLEANED = "cleaned"

_COPIES_AT_ONCE = 16
# A reader that lists files and reads them whole would misread a table that has any other.
_HARMLESS_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType"}
# A stream commits every few seconds, and a commit takes longer the longer the log is.
_SETTINGS = {"delta.checkpointInterval": "20", "delta.logRetentionDuration": "interval 2 days"}
_AFTER_A_COMMIT = PostCommitHookProperties(cleanup_expired_logs=False)


class Snapshot(NamedTuple):
    """A table as of one commit. One that is yet to be made is empty, at version 0."""

    version: int
    files: Sequence[File]

    def places(self) -> set[Place]:
        return {file.place for file in self.files}


class Table:
    """It remembers what it has read of the log, so one thread at a time may use it."""

    def __init__(self, lake: Place, name: str) -> None:
        self.name = name
        self.place = lake / name
        self.layout = TABLES[name]
        self._log = self.place / "_delta_log"
        self._delta: DeltaTable | None = None
        self.latest = self._before = Snapshot(-1, ())
        # The copies in the table's folder that no commit names yet, by original and last cleaning.
        self._copies: dict[tuple[Place, int | None], File] = {}

    def exists(self) -> bool:
        if self._delta is None:
            with self.storage_errors():
                if self._commit_file(0).find() or (self._log / "_last_checkpoint").find():
                    self._delta = self._open()
        return self._delta is not None

    def create(self) -> None:
        """Make the table ready for commits, whether it is new or of an earlier release."""
        delta, setting = self._made(), self._statistics_setting()
        if not setting.keys() <= delta.metadata().configuration.keys():
            with self.storage_errors():
                delta.alter.set_table_properties(setting)

    def _made(self) -> DeltaTable:
        if not self.exists():
            with self.storage_errors():
                self.place.make_folder()
                try:
                    DeltaTable.create(
                        str(self.place),
                        self.layout.schema,
                        configuration=_SETTINGS | self._statistics_setting(),
                        storage_options=self._options(),
                        commit_properties=CommitProperties(max_commit_retries=0),
                    )
                except DeltaError:
                    if not self.exists():  # Else another job has just made it.
                        raise
                self._commit_file(0).sync()
                self._delta = self._open()
        assert self._delta is not None
        return self._delta

    def snapshot(self) -> Snapshot:
        """What the last commit names. The folder may hold more, so it is never listed."""
        if not self.exists():
            return Snapshot(0, ())
        delta = self._made()
        with self.storage_errors():
            # Two looks cost less than listing the log, which loses its oldest commits first.
            version = self.latest.version
            if self._commit_file(version + 1).find() or not self._commit_file(version).find():
                delta.update_incremental()
                self._check_readable(delta)
                self._before, self.latest = self.latest, self._snapshot_of(delta)
        return self.latest

    def at(self, version: int) -> Snapshot | None:
        """None if the log no longer goes back that far."""
        for known in (self.latest, self._before):
            if known.version == version:
                return known
        with suppress(DeltaError):
            return self._snapshot_of(self._open(version))
        return None

    def id(self) -> str:
        """It changes if the table is deleted and made again."""
        return str(self._made().metadata().id)

    def mark(self, name: str) -> int | None:
        """A number that some commit has left, as of the last snapshot."""
        with self.storage_errors():
            return self._delta.transaction_version(f"ebt-node/{name}") if self._delta else None

    def commit(
        self,
        base: Snapshot,
        add: Sequence[File] = (),
        remove: Sequence[File] = (),
        marks: Mapping[str, int] | None = None,
        *,
        changes_rows: bool = True,
    ) -> bool:
        """False if another commit has come since `base`. `add` are files of a job's own folder."""
        self.create()
        delta, now = self._made(), time.time_ns() // 10**6
        if self.snapshot().version != base.version:
            return False
        with self.storage_errors():
            copies = self._copy_in(add)
            actions: list[AddAction | RemoveAction] = [
                *(self._added(file, now, changes_rows) for file in copies.values()),
                *(RemoveAction(self._path(one), changes_rows, now, one.size, {}) for one in remove),
            ]
            left = [Transaction(f"ebt-node/{name}", at) for name, at in (marks or {}).items()]
            terms = CommitProperties(max_commit_retries=0, app_transactions=left)
            try:
                delta.create_write_transaction(
                    actions,
                    "append",
                    delta.schema(),
                    commit_properties=terms,
                    post_commithook_properties=_AFTER_A_COMMIT,
                )
            except CommitFailedError:
                if (latest := self.snapshot()).version == base.version:
                    raise
                # S3 also refuses a commit that it has taken, if it is sent again for a lost answer.
                if not {one.place for one in copies.values()} & latest.places():
                    self._copies |= copies
                    return False
            self._commit_file(base.version + 1).sync()
        return True

    def discard_copies(self) -> None:
        """Delete what lost commits have left in the table's folder."""
        with self.storage_errors():
            while self._copies:
                self._copies.popitem()[1].place.delete()

    def shorten_log(self) -> None:
        """Delete the commits that are older than the table's setting keeps."""
        with self.storage_errors():
            self.snapshot()
            self._made().cleanup_metadata()

    def expired(self, keep_hours: int) -> list[Place]:
        """The files that no commit has named for that long."""
        with self.storage_errors():
            names = self._made().vacuum(
                keep_hours, dry_run=True, enforce_retention_duration=False, full=True
            )
        return [self.place / name for name in names]

    @contextmanager
    def storage_errors(self) -> Iterator[None]:
        with storage_errors(self.place.parent):
            yield

    def _statistics_setting(self) -> dict[str, str]:
        """Without it, `deltalake` gives the other columns null bounds, which Arrow 22 misreads."""
        if not self.layout.bounded:
            return {"delta.dataSkippingNumIndexedCols": "0"}
        return {"delta.dataSkippingStatsColumns": ",".join(self.layout.bounded)}

    def _open(self, version: int | None = None) -> DeltaTable:
        return DeltaTable(str(self.place), version, self._options())

    def _options(self) -> dict[str, str]:
        if not self.place.on_s3:
            return {}
        options = {"conditional_put": "etag"}
        if endpoint := self.place.endpoint:
            is_plain = endpoint.startswith("http:")
            options |= {"AWS_ENDPOINT_URL": endpoint, "AWS_ALLOW_HTTP": str(is_plain).lower()}
        return options

    def _check_readable(self, delta: DeltaTable) -> None:
        protocol = delta.protocol()
        features = set(protocol.reader_features or ()) - _HARMLESS_FEATURES
        features |= {"columnMapping"} if protocol.min_reader_version == 2 else set()
        features |= {"partitions"} if delta.metadata().partition_columns else set()
        if features:
            raise InvalidInputError(
                f"another tool has given the table {self.place} {', '.join(sorted(features))},"
                " which the pipeline would misread; have that tool drop the feature"
            )

    def _snapshot_of(self, delta: DeltaTable) -> Snapshot:
        known = {file.place.path: file for file in self.latest.files}
        actions = pa.table(delta.get_add_actions(flatten=True))
        values = {name: values_of(actions[name]) for name in actions.column_names}
        files = []
        for at, path in enumerate(values["path"]):
            place = self.place / unquote(path)
            files.append(
                known.get(place.path)
                or self._file(place, {name: column[at] for name, column in values.items()})
            )
        return Snapshot(delta.version(), files)

    def _file(self, place: Place, action: Mapping[str, Any]) -> File:
        rows, bounds = action["num_records"], {}
        if rows is None:
            rows = pq.read_metadata(place.path, filesystem=place.filesystem).num_rows
        for name in self.layout.bounded:
            low, high, nulls = (action.get(f"{of}.{name}") for of in ("min", "max", "null_count"))
            if nulls == rows or None not in (low, high, nulls):
                # Other writers cut the greatest time down to a millisecond.
                if high is not None and self.layout.schema.field(name).type == TIME:
                    high += 999
                bounds[name] = Bounds(low, high, nulls or 0)
        return File(place, action["size_bytes"], rows, bounds)

    def _copy_in(self, files: Sequence[File]) -> dict[tuple[Place, int | None], File]:
        """A copy from before a cleaning may be deleted at any time, so it is never used again."""
        cleaned = self.mark(CLEANED)

        def copy(file: File) -> File:
            if (made := self._copies.pop((file.place, cleaned), None)) is not None:
                return made
            ending = FULL if file.place.name.endswith(FULL) else ".parquet"
            file.place.copy_to(target := self.place / f"{uuid.uuid4().hex}{ending}")
            return file._replace(place=target)

        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            copies = zip(files, threads.map(copy, files), strict=True)
            return {(file.place, cleaned): made for file, made in copies}

    def _added(self, file: File, now: int, changes_rows: bool) -> AddAction:
        lows, highs = {}, {}
        for name, (low, high, _) in file.bounds.items():
            if low is not None and self.layout.schema.field(name).type == TIME:
                lows[name], highs[name] = _time_text(low // 1000), _time_text(-(-high // 1000))
            elif low is not None:
                lows[name], highs[name] = low, high
        statistics = {
            "numRecords": file.rows,
            "minValues": lows,
            "maxValues": highs,
            "nullCount": {name: bounds.nulls for name, bounds in file.bounds.items()},
        }
        return AddAction(file.place.name, file.size, {}, now, changes_rows, json.dumps(statistics))

    def _path(self, file: File) -> str:
        return file.place.path.removeprefix(f"{self.place.path}/")

    def _commit_file(self, version: int) -> Place:
        return self._log / f"{version:020}.json"


@contextmanager
def storage_errors(lake: Place) -> Iterator[None]:
    try:
        yield
    except (OSError, DeltaError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        cure = "check the AWS_* variables" if lake.on_s3 else "mend that, or choose another"
        raise StorageError(f"cannot use the lake {lake}: {cause}; {cure}") from error


def _time_text(milliseconds: int) -> str:
    time = UNIX_EPOCH + timedelta(milliseconds=milliseconds)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
