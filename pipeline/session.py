"""Starts Spark quietly, or connects to it. A failure of Spark ends the session with one line."""

import logging
import os
import re
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline.requirements import (
    PipelineError,
    require_connect,
    require_java,
    require_spark,
)
from ebt_node.pipeline.shipping import ship_code
from ebt_node.pipeline.spark_errors import SPARK_ERRORS, cause_in, cause_of

CONNECT_PORT = 15002
CONNECT_SECONDS = 10

_log = logging.getLogger(__name__)
# A server of Spark Connect lets a session choose only settings such as these.
_OF_THE_SESSION = {
    "spark.sql.session.timeZone": "UTC",
    # Spark is given files, not folders, and would start a task to look at each.
    "spark.sql.sources.parallelPartitionDiscovery.threshold": "100000",
    # A row may be a block of 4 MiB, and the default is to hand Python 10,000 rows at once.
    "spark.sql.execution.arrow.maxBytesPerBatch": "8m",
}
_SETTINGS = _OF_THE_SESSION | {
    "spark.app.name": "ebt-node",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "WARN",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    # The log of a long stream would otherwise fill the driver.
    "spark.sql.ui.retainedExecutions": "10",
    "spark.ui.retainedJobs": "20",
    "spark.ui.retainedStages": "20",
}
_ON_ONE_MACHINE = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    # Python does most of the work, so the JVM's slow optimising compiler would not pay its way.
    "spark.driver.defaultJavaOptions": (
        "-XX:+UseParallelGC -XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m"
    ),
    # This one JVM is also the executor, so it needs room for a task on each core.
    "spark.driver.memory": f"{512 + 256 * max(2, os.cpu_count() or 1)}m",
    "spark.shuffle.compress": "false",  # No network is crossed, and signatures do not shrink.
    "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
}


@contextmanager
def spark_session(
    master: str | None = None, settings: Mapping[str, str] | None = None
) -> Iterator[SparkSession]:
    """A session on `master`, by default all local cores. Spark's log is kept only on failure.

    `sc://HOST:PORT` is a server of Spark Connect. If this thread already has a session, that one
    is used as it is, and left running.
    """
    if running := SparkSession.getActiveSession():
        yield running
        return
    master = master or os.environ.get("SPARK_REMOTE")
    if master and master.startswith("sc:"):
        session = _connected(master, settings or {})
    else:
        session = _started(master, settings or {})
    with session as spark:
        yield spark


def register(spark: SparkSession) -> None:
    """Make the format "ebt" known to this session."""
    require_spark(4, 0, 'the data source "ebt"')
    from ebt_node.pipeline.datasource import EbtDataSource

    spark.dataSource.register(EbtDataSource)


@contextmanager
def _connected(url: str, settings: Mapping[str, str]) -> Iterator[SparkSession]:
    require_connect()
    _check_reachable(url)
    try:
        spark = (
            SparkSession.Builder()
            .remote(url)
            .config(map={**_OF_THE_SESSION, **settings})
            .getOrCreate()
        )
        try:
            ship_code(spark)
            yield spark
        finally:
            spark.stop()
    except PySparkException as error:
        raise PipelineError(f"Spark failed: {cause_of(error)}") from error


def _check_reachable(url: str) -> None:
    """Spark's client would try for ten minutes in silence. The rest of the URL may hold a token."""
    try:
        parts = urlsplit(url)
        place = parts.hostname or "", parts.port or CONNECT_PORT
        socket.create_connection(place, CONNECT_SECONDS).close()
    except ValueError:
        raise InvalidInputError("a URL of Spark Connect is sc://HOST:PORT") from None
    except OSError as error:
        raise PipelineError(
            f"cannot reach Spark Connect at {place[0]}:{place[1]}: {error.strerror or error};"
            " check --master"
        ) from None


@contextmanager
def _started(master: str | None, settings: Mapping[str, str]) -> Iterator[SparkSession]:
    require_java()
    _log.info("Starting Spark")
    descriptor, name = tempfile.mkstemp(prefix="ebt-node-spark-", suffix=".log")
    log: Path | None = Path(name)
    try:
        with open(descriptor, "wb") as file, _output_to(file.fileno()):
            spark = _builder(master, settings).getOrCreate()
        try:
            if not _is_embedded(str(spark.sparkContext.master)):
                ship_code(spark)
            yield spark
        finally:
            # A signal to the whole group ends the JVM too, and that must hide no other outcome.
            with suppress(Py4JError, ConnectionError), warnings.catch_warnings(action="ignore"):
                spark.stop()
    except SPARK_ERRORS as error:
        log, cause = None, cause_of(error)
        if "JAVA_GATEWAY_EXITED" in str(error):  # Only the log says why the JVM would not start.
            cause = cause_in(Path(name).read_text(errors="replace") or str(error))
        raise PipelineError(f"Spark failed: {cause} (its log is {name})") from error
    finally:
        if log:
            log.unlink(missing_ok=True)


def _is_embedded(master: str) -> bool:
    return re.fullmatch(r"local(\[.*\])?", master) is not None


def _builder(master: str | None, settings: Mapping[str, str]) -> SparkSession.Builder:
    chosen = dict(_SETTINGS)
    # Under spark-submit the JVM is already running, and its master stands.
    if master or "PYSPARK_GATEWAY_PORT" not in os.environ:
        chosen["spark.master"] = master or "local[*]"
    if chosen.get("spark.master", "").startswith("local"):
        chosen |= _ON_ONE_MACHINE
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("SPARK_LOCAL_HOSTNAME", "127.0.0.1")
    python = os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    if python == sys.executable and _is_embedded(chosen.get("spark.master", "")):
        chosen["spark.python.daemon.module"] = f"{__package__}.worker_daemon"
    return SparkSession.Builder().config(map={**chosen, **settings})


@contextmanager
def _output_to(descriptor: int) -> Iterator[None]:
    """The JVM keeps the standard output and error that it was started with."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    try:
        for number in saved:
            os.dup2(descriptor, number)
        yield
    finally:
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)
