"""`make uvloop` and `make lowest` really run on what they are named for."""

import asyncio
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


async def test_the_loop_is_the_one_that_was_asked_for(pytestconfig):
    package = type(asyncio.get_running_loop()).__module__.partition(".")[0]
    assert package == pytestconfig.getoption("loop")


@pytest.mark.parametrize(
    "line", PROJECT["dependencies"] + PROJECT["optional-dependencies"]["pipeline"]
)
def test_a_dependency_has_a_lower_bound_and_is_at_it_when_asked(line, pytestconfig):
    needed = Requirement(line)
    (bound,) = [Version(one.version) for one in needed.specifier if one.operator in (">=", "==")]
    installed = Version(version(needed.name))
    # `make spark` tries the older PySparks, which are too large to fetch for every run.
    is_lowest = pytestconfig.getoption("lowest_bounds") and needed.name != "pyspark"
    assert installed == bound if is_lowest else installed >= bound
