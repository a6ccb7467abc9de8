"""The fixtures of Spark and of S3. `--spark connect` runs every job through Spark Connect."""

import os
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from ebt_node import pipeline
from ebt_node.pipeline.requirements import spark_is_at_least
from tests.support import s3
from tests.support.commands import eventually
from tests.support.programs import need

QUICK_JAVA = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    # With less room, the JVM compiles the same code and collects the same garbage many times.
    "-XX:ReservedCodeCacheSize=256m",
    "-XX:MetaspaceSize=512m",
    "-Xms1g",
    # Checking the bytecode of Spark's own classes is a good part of a start.
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
]
QUICK_SPARK = {
    "spark.driver.defaultJavaOptions": " ".join(QUICK_JAVA),
    "spark.sql.shuffle.partitions": "2",
    # Planning and compiling a query take longer than running it on so few rows.
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
}
QUICK_FLAGS = [f"--conf={name}={value}" for name, value in QUICK_SPARK.items()]


def needs_spark(major, minor):
    return pytest.mark.skipif(
        not spark_is_at_least(major, minor), reason=f"this needs Spark {major}.{minor}"
    )


def spark_program(name):
    import pyspark

    return str(Path(pyspark.__file__).with_name("bin") / name)


@pytest.fixture(scope="session")
def connect_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="session")
def spark(pytestconfig, connect_port, tmp_path_factory):
    """The one JVM of all the tests that need no cluster and kill none. It serves Connect too."""
    need("java", package="default-jre-headless")
    binding = "spark.connect.grpc.binding"
    settings = QUICK_SPARK | {f"{binding}.address": "127.0.0.1", f"{binding}.port": connect_port}
    with ExitStack() as stack:
        if pytestconfig.getoption("spark") == "connect":
            stack.enter_context(_server(settings, connect_port, tmp_path_factory.mktemp("connect")))
            yield stack.enter_context(pipeline.spark_session(f"sc://127.0.0.1:{connect_port}"))
            return
        if spark_is_at_least(4, 0):
            settings["spark.plugins"] = "org.apache.spark.sql.connect.SparkConnectPlugin"
        yield stack.enter_context(pipeline.spark_session("local[2]", settings))


@pytest.fixture(scope="session")
def master(spark, connect_port):
    """For a command in a process of its own. Through Connect, it has no JVM to start."""
    return [f"--master=sc://127.0.0.1:{connect_port}"] if spark_is_at_least(4, 0) else QUICK_FLAGS


@pytest.fixture(scope="session")
def s3_server():
    with s3.serving() as url:
        yield url


@pytest.fixture
def on_s3(s3_server, monkeypatch):
    """The URL of an empty folder."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(params=["disk", "s3"])
def anywhere(request, tmp_path):
    """A place for a lake."""
    return request.getfixturevalue("on_s3") if request.param == "s3" else str(tmp_path / "lake")


def own_jvm():
    """The environment of a command that starts Spark itself, whatever this process has done."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SPARK_CONN")}


@contextmanager
def _server(settings, port, folder):
    words = ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    words += ["--master=local[2]", "--conf=spark.ui.enabled=false"]
    words += [f"--conf={name}={value}" for name, value in settings.items()]
    loopback = dict.fromkeys(("SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"), "127.0.0.1")
    environment = os.environ | loopback | {"PYSPARK_PYTHON": sys.executable}
    environment["SPARK_HOME"] = str(Path(spark_program("")).parent)
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(
            [spark_program("spark-submit"), *words], env=environment, cwd=folder, stderr=log
        ) as server,
    ):
        try:
            eventually(lambda: _is_listening(port))
            yield
        finally:
            server.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
