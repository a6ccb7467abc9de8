"""What the pipeline needs beyond the node: its extra, and Java."""

import os
import re
import shutil
import subprocess
from importlib.util import find_spec

from ebt_node.errors import EbtError

MIN_JAVA = 17

_PACKAGES = ("pyspark", "pyarrow", "pandas", "deltalake")
_INSTALL_JAVA = "run `apt install default-jre-headless` or `brew install openjdk@17`"


class PipelineError(EbtError):
    """Spark cannot start, or a job failed."""


def require_packages() -> None:
    if absent := [name for name in _PACKAGES if find_spec(name) is None]:
        raise PipelineError(
            f"the pipeline needs {', '.join(absent)};"
            " run `pip install '.[pipeline]'` in ebt-node's source folder"
        )


def spark_is_at_least(major: int, minor: int) -> bool:
    import pyspark

    return tuple(map(int, pyspark.__version__.split(".")[:2])) >= (major, minor)


def require_spark(major: int, minor: int, feature: str) -> None:
    import pyspark

    if not spark_is_at_least(major, minor):
        raise PipelineError(
            f"{feature} needs Spark {major}.{minor} or later, and this is {pyspark.__version__};"
            " the other jobs do without it"
        )


def require_connect() -> None:
    require_spark(4, 0, "Spark Connect")
    if find_spec("grpc_status") is None:
        raise PipelineError(
            "Spark Connect needs grpcio; run `pip install '.[connect]'` in ebt-node's source folder"
        )


def require_java() -> None:
    """Look where Spark's launcher does, which fails with no useful word."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    if java is None:
        cause = f"JAVA_HOME ({home}) holds none; unset it, or" if home else "there is none;"
        raise PipelineError(
            f"the pipeline needs Java {MIN_JAVA} or later, and {cause} {_INSTALL_JAVA}"
        )
    answer = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace")
    version = re.search(r'version "(?:1\.)?(\d+)', answer.stderr)
    if answer.returncode or (version and int(version[1]) < MIN_JAVA):
        found = f"is Java {version[1]}" if version else "does not run"
        raise PipelineError(
            f"the pipeline needs Java {MIN_JAVA} or later, and {java} {found}; {_INSTALL_JAVA}"
        )
