"""Tells Spark's failures apart, and finds the one line that gives the cause."""

import re

from py4j.protocol import Py4JError, Py4JNetworkError
from pyspark.errors import PySparkException

from ebt_node.errors import EbtError

MAX_CAUSE_CHARACTERS = 300
SPARK_ERRORS = (PySparkException, Py4JError, ConnectionRefusedError)

_OUR_ERROR = re.compile(r"^\s*ebt_node\.[\w.]+Error: (.+)", re.MULTILINE)
_ANY_ERROR = re.compile(r"(?:^\s*|: |\" )([\w.]+(?:Error|Exception): .+)", re.MULTILINE)


def has_ended(error: Exception) -> bool:
    """Whether it shows that the JVM is gone."""
    return isinstance(error, Py4JNetworkError | ConnectionRefusedError)


def cause_of(error: Exception) -> str:
    if has_ended(error):
        return "its JVM ended, perhaps for lack of memory"
    return str(error) if isinstance(error, EbtError) else cause_in(str(error))


def cause_in(text: str) -> str:
    """The one line that matters among the stack traces of two languages."""
    if ours := _OUR_ERROR.findall(text):
        return str(ours[-1])
    lines = _ANY_ERROR.findall(text) or text.strip().splitlines()[:1] or ["it gave no cause"]
    return str(lines[-1])[:MAX_CAUSE_CHARACTERS]
