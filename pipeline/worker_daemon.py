"""Starts Spark's Python workers when they run on the driver's machine, with the driver's Python.

Spark puts its own zip files first on their path. Python would compile PySpark from those at every
start, and list them again for every task, though the same PySpark is installed.
"""

import sys

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    sys.path_importer_cache.clear()

    from pyspark import daemon

    import ebt_node.pipeline.ingesting  # noqa: F401  Each worker is a fork, and so has it loaded.

    daemon.manager()
