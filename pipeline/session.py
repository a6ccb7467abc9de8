"""Starts Spark quietly, ships our code to a cluster, and turns Spark's failures into one line."""

import atexit
import logging
import os
import re
import shutil
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from py4j.protocol import Py4JError, Py4JNetworkError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from ebt_node.pipeline.requirements import PipelineError, require_java

MAX_CAUSE_CHARACTERS = 300

_log = logging.getLogger(__name__)
_SETTINGS = {
    "spark.app.name": "ebt-node",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "WARN",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    # A row may be a block of 4 MiB, and the default is to read 4,096 rows at once.
    "spark.sql.parquet.columnarReaderBatchSize": "32",
    "spark.sql.execution.arrow.maxBytesPerBatch": "8m",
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
_OUR_ERROR = re.compile(r"^\s*ebt_node\.[\w.]+Error: (.+)", re.MULTILINE)
_ANY_ERROR = re.compile(r"(?:^\s*|: |\" )([\w.]+(?:Error|Exception): .+)", re.MULTILINE)


@contextmanager
def spark_session(
    master: str | None = None, settings: Mapping[str, str] | None = None
) -> Iterator[SparkSession]:
    """A session on `master`, by default all local cores. Spark's log is kept only on failure.

    If this thread already has a session, that one is used as it is, and left running.
    """
    if running := SparkSession.getActiveSession():
        yield running
        return
    require_java()
    _log.info("Starting Spark")
    descriptor, name = tempfile.mkstemp(prefix="ebt-node-spark-", suffix=".log")
    log: Path | None = Path(name)
    try:
        with open(descriptor, "wb") as file, _output_to(file.fileno()):
            spark = _builder(master, settings or {}).getOrCreate()
        try:
            if not re.fullmatch(r"local(\[.*\])?", str(spark.sparkContext.master)):
                ship_code(spark)
            yield spark
        finally:
            # A signal to the whole group ends the JVM too, and that must hide no other outcome.
            with suppress(Py4JError, ConnectionError), warnings.catch_warnings(action="ignore"):
                spark.stop()
    except (PySparkException, Py4JError, ConnectionRefusedError) as error:
        log, text = None, str(error)
        if "JAVA_GATEWAY_EXITED" in text:  # Only the log says why the JVM would not start.
            text = Path(name).read_text(errors="replace") or text
        elif isinstance(error, Py4JNetworkError | ConnectionRefusedError):
            text = "its JVM ended, perhaps for lack of memory"
        raise PipelineError(f"Spark failed: {_cause_in(text)} (its log is {name})") from error
    finally:
        if log:
            log.unlink(missing_ok=True)


def ship_code(spark: SparkSession) -> None:
    """Send ebt-node itself to the executors. They must already have its dependencies."""
    spark.sparkContext.addPyFile(str(_zipped_code()))


def _cause_in(text: str) -> str:
    """The one line that matters among the stack traces of two languages."""
    if ours := _OUR_ERROR.findall(text):
        return str(ours[-1])
    lines = _ANY_ERROR.findall(text) or text.strip().splitlines()[:1] or ["it gave no cause"]
    return str(lines[-1])[:MAX_CAUSE_CHARACTERS]


def task_count(spark: SparkSession, work: int, least: int, most: int) -> int:
    """How many tasks share `work`: one a core if each gets `least`, and none gets over `most`."""
    cores = spark.sparkContext.defaultParallelism
    waves = -(-work // (most * cores))
    return max(1, min(waves * cores, work // least))


def _builder(master: str | None, settings: Mapping[str, str]) -> SparkSession.Builder:
    chosen = dict(_SETTINGS)
    # Under spark-submit the JVM is already running, and its master stands.
    if master or "PYSPARK_GATEWAY_PORT" not in os.environ:
        chosen["spark.master"] = master or "local[*]"
    if chosen.get("spark.master", "").startswith("local"):
        chosen |= _ON_ONE_MACHINE
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("SPARK_LOCAL_HOSTNAME", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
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


@cache
def _zipped_code() -> Path:
    """It lasts as long as this process, since an executor fetches it when it first needs it."""
    path = Path(tempfile.mkdtemp(prefix="ebt-node-code-"), "ebt_node.zip")
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, file in _source_files("ebt_node"):
            archive.write(file, name)
    return path


def _source_files(package: str) -> Iterator[tuple[str, Path]]:
    folders = import_module(package).__path__
    for file in Path(folders[0]).glob("*.py"):
        yield f"{package.replace('.', '/')}/{file.name}", file
    for module in iter_modules(folders):
        if module.ispkg:
            yield from _source_files(f"{package}.{module.name}")
