"""The Spark jobs. Each takes the caller's SparkSession; docs/pipeline.md is the manual.

Names load on first use, so that executors import only what they run, and so that a missing extra
is one line that names the cure.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ebt_node.pipeline.requirements import require_packages

if TYPE_CHECKING:
    from ebt_node.pipeline.datasource import register as register
    from ebt_node.pipeline.follow_graph import graph as graph
    from ebt_node.pipeline.ingesting import ingest as ingest
    from ebt_node.pipeline.lake import clean as clean
    from ebt_node.pipeline.lake import compact as compact
    from ebt_node.pipeline.lake import read_table as read_table
    from ebt_node.pipeline.loading import load as load
    from ebt_node.pipeline.reporting import report as report
    from ebt_node.pipeline.session import ship_code as ship_code
    from ebt_node.pipeline.session import spark_session as spark_session
    from ebt_node.pipeline.streaming import stream as stream
    from ebt_node.pipeline.sweeping import sweep as sweep

_MODULES = {
    "clean": "lake",
    "compact": "lake",
    "graph": "follow_graph",
    "ingest": "ingesting",
    "load": "loading",
    "read_table": "lake",
    "register": "datasource",
    "report": "reporting",
    "ship_code": "session",
    "spark_session": "session",
    "stream": "streaming",
    "sweep": "sweeping",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_packages()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
