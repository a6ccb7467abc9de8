import asyncio
import gc
import os
import signal

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from tests.support import s3
from tests.support.commands import Homes
from tests.support.nodes import Nodes

pytest_plugins = ["tests.support.spark"]

# Before any JVM starts, since its workers keep the environment that it had.
os.environ |= s3.VARIABLES

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands that the tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--loop", choices=("asyncio", "uvloop"), default="asyncio")
    parser.addoption("--spark", choices=("embedded", "connect"), default="embedded")
    parser.addoption(
        "--lowest-bounds", action="store_true", help="Expect each dependency at its lower bound."
    )


def pytest_configure(config):
    if config.getoption("loop") == "uvloop":
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Spark's tests share one worker, and so one JVM. They are the longest, so they start first."""
    for item in items:
        if item.get_closest_marker("spark"):
            item.add_marker(pytest.mark.xdist_group("spark"))


def pytest_collection_finish():
    """Or each full collection of garbage would walk all the modules that the tests have loaded."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_real_home(tmp_path, monkeypatch):
    """No test may touch the home of whoever runs it."""
    monkeypatch.setitem(os.environ, "EBT_NODE_HOME", str(tmp_path / "default-home"))
    monkeypatch.setitem(os.environ, "XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
async def nodes(tmp_path, caplog):
    running = Nodes(tmp_path)
    yield running
    await running.stop_all()
    crashes = [record for record in caplog.get_records("call") if record.exc_info]
    assert not crashes + [record for record in caplog.records if record.exc_info]


@pytest.fixture
def homes(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # It doubles a command's start.
    monkeypatch.setenv("EBT_NODE_DEBUG", "1")
    with Homes(tmp_path, forks_serve=True) as made:
        yield made
