"""The Spark jobs. Each takes the caller's SparkSession; docs/guides/pipeline.md is the manual.

Names load on first use, so that executors import only what they run, and so that a missing extra
is one line that names the cure.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ebt_node.pipeline.requirements import require_packages

if TYPE_CHECKING:
    from ebt_node.pipeline.follow_graph import graph as graph
    from ebt_node.pipeline.forgetting import forget as forget
    from ebt_node.pipeline.ingesting import ingest as ingest
    from ebt_node.pipeline.loading import load as load
    from ebt_node.pipeline.querying import read_table as read_table
    from ebt_node.pipeline.querying import sql as sql
    from ebt_node.pipeline.reporting import report as report
    from ebt_node.pipeline.session import register as register
    from ebt_node.pipeline.session import spark_session as spark_session
    from ebt_node.pipeline.shipping import ship_code as ship_code
    from ebt_node.pipeline.sink import write_log as write_log
    from ebt_node.pipeline.streaming import stream as stream
    from ebt_node.pipeline.sweeping import sweep as sweep
    from ebt_node.pipeline.upkeep import clean as clean
    from ebt_node.pipeline.upkeep import compact as compact

_MODULES = {
    "clean": "upkeep",
    "compact": "upkeep",
    "forget": "forgetting",
    "graph": "follow_graph",
    "ingest": "ingesting",
    "load": "loading",
    "read_table": "querying",
    "register": "session",
    "report": "reporting",
    "ship_code": "shipping",
    "spark_session": "session",
    "sql": "querying",
    "stream": "streaming",
    "sweep": "sweeping",
    "write_log": "sink",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_packages()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
