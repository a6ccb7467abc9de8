"""Sends this package's code to the executors of a cluster."""

import atexit
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from pyspark.sql import SparkSession

from ebt_node.pipeline.frames import is_connect


def ship_code(spark: SparkSession) -> None:
    """Send ebt-node itself to the executors. They must already have its dependencies."""
    if is_connect(spark):
        spark.addArtifacts(str(_zipped_code()), pyfile=True)
    else:
        spark.sparkContext.addPyFile(str(_zipped_code()))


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
