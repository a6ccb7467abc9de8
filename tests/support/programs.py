"""Programs that some tests need. Without one they are skipped with a notice, but fail in CI."""

import os
import shutil

import pytest


def need(*names, package):
    """The path of the first of these programs that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        lacking(f"this test needs {names[0]}, from the package {package}")
    return found


def lacking(notice):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(notice)
