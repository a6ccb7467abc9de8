"""What a pipeline command gets: a Spark session with progress on the terminal, and the node."""

import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from socketserver import BaseServer
from tempfile import TemporaryFile
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ebt_node.cli.app import App
from ebt_node.cli.output import Output, count, safe
from ebt_node.web.operations import archives, reading

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from ebt_node.pipeline.lake import Lake
    from ebt_node.pipeline.loading import Loaded

POLL_SECONDS = 0.5
# So many rows of a result share one header, and their columns' widths.
TABLE_ROWS = 1000

_log = logging.getLogger("ebt_node.pipeline")


class _Stages(logging.Handler):
    """The jobs log each stage as it starts, and some give the `share` of it that is done."""

    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self._bar = bar
        self._task = bar.add_task("Working", total=None)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            self._bar.console.print(safe(record.getMessage()), soft_wrap=True)
        else:
            self._bar.update(self._task, description=record.getMessage())
            self.set_share(getattr(record, "share", None))

    def set_share(self, share: float | None) -> None:
        # Not `update`, which cannot take a total away, and stops the clock at a full bar.
        task = self._bar.tasks[0]
        task.total, task.completed = (None, 0) if share is None else (1, min(share, 0.999))


@dataclass(frozen=True)
class Job:
    """The options that every pipeline command takes, and the Spark session that they describe."""

    app: App
    lake: str
    master: str | None
    settings: Mapping[str, str]

    @contextmanager
    def progress(self) -> Iterator[_Stages]:
        on_terminal = sys.stderr.isatty()
        # A copy of the descriptor, since Spark's log takes the original while the JVM starts.
        file = os.fdopen(os.dup(sys.stderr.fileno()), "w") if on_terminal else sys.stderr
        console = Console(file=file, markup=False, emoji=False, highlight=False)
        text = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), text, BarColumn(24), TimeElapsedColumn()
        bar = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not on_terminal,
            redirect_stdout=sys.stdout.isatty() and not self.app.out.as_json,
        )
        _silence_spark()
        with bar:
            stages = _Stages(bar)
            _log.setLevel(logging.INFO)
            _log.propagate, _log.handlers = False, [stages]
            try:
                yield stages
            finally:
                _log.propagate, _log.handlers = True, []

    @contextmanager
    def spark(self) -> Iterator["SparkSession"]:
        from ebt_node.pipeline.frames import is_connect
        from ebt_node.pipeline.session import spark_session

        done, on_interrupt = Event(), signal.getsignal(signal.SIGINT)
        with (
            self._tidied_if_stopped(),
            self.progress() as stages,
            spark_session(self.master, self.settings) as spark,
        ):
            # Spark's own handler calls the JVM in the middle of another call, which breaks both.
            signal.signal(signal.SIGINT, on_interrupt)
            watcher = Thread(target=_watch_tasks, args=(spark, stages, done), daemon=True)
            if sys.stderr.isatty() and not is_connect(spark):
                watcher.start()
            try:
                yield spark
            finally:
                done.set()

    @contextmanager
    def _tidied_if_stopped(self) -> Iterator[None]:
        """Tasks write on after their job has removed its folder, until Spark has stopped."""
        from ebt_node.pipeline.lake import Lake

        try:
            yield
        except KeyboardInterrupt:
            Lake(self.lake).remove_abandoned_work()
            raise

    def show(self, results: Mapping[str, Any]) -> None:
        self.app.out.result(dict(results))
        self.app.out.fields({name.replace("_", " "): value for name, value in results.items()})


def load_through(node: App, lake: "Lake", chosen: "DataFrame") -> "Loaded":
    """A running node is its home's one writer, so it gets the messages as an import."""
    from ebt_node.pipeline import loading

    before = node.call(reading.clock)
    with TemporaryFile(dir=node.home.path) as archive:  # That disk must have room for it anyway.
        refused = loading.write_archive(lake, chosen, before, archive)
        _log.info("The running node is verifying and storing messages")
        archive.seek(0)
        done = node.call(archives.import_archive, archive, on_progress=node.out.advance)
    if done.rejected:
        refused["the feeds named above"] = f"the node rejected {count(done.rejected, 'record')}"
    grown = sum(head > before.get(feed, 0) for feed, head in node.call(reading.clock).items())
    return loading.Loaded({"feeds": grown, "messages": done.imported}, chosen, refused)


def print_rows(out: Output, rows: "DataFrame") -> None:
    """Spark makes the text, so no type is left to Python and no time to this machine's zone."""
    from ebt_node.pipeline.frames import json_texts

    if out.as_json:
        for text in json_texts(rows):
            out.json_line(text.encode())
        return
    cells = [
        f"{'base64' if kind == 'binary' else 'string'}(_{place})"
        for place, (_, kind) in enumerate(rows.dtypes)
    ]
    numbered = rows.toDF(*(f"_{place}" for place in range(len(cells))))
    found, titles = numbered.selectExpr(*cells).toLocalIterator(), list(map(safe, rows.columns))
    out.table(titles, islice(found, TABLE_ROWS))
    while some := list(islice(found, TABLE_ROWS)):
        out.table(titles, some)


def _silence_spark() -> None:
    """Py4J and PySpark log each failure that they also raise, Ctrl-C included."""
    from pyspark import accumulators

    # It would print a stack trace when a signal to the whole group ends the JVM.
    for server in vars(accumulators).values():  # Its name differs among Spark's versions.
        if (
            isinstance(server, type)
            and server.__module__ == accumulators.__name__
            and issubclass(server, BaseServer)
        ):
            server.handle_error = lambda *_: None  # type: ignore[method-assign]
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        logging.getLogger(name).disabled = True
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    logging.getLogger().addFilter(_is_not_from_py4j)  # It logs some on the root logger.


def _is_not_from_py4j(record: logging.LogRecord) -> bool:
    return Path(record.pathname).parent.name != "py4j"


def _watch_tasks(spark: "SparkSession", stages: _Stages, done: Event) -> None:
    from py4j.protocol import Py4JError

    with suppress(Py4JError):  # The JVM may stop between two questions.
        tracker = spark.sparkContext.statusTracker()
        while not done.wait(POLL_SECONDS):
            active = [*filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))]
            if total := sum(stage.numTasks for stage in active):
                finished = sum(stage.numCompletedTasks for stage in active)
                stages.set_share(finished / total if finished else None)
