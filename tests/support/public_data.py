"""Public test files are not ours to ship. Tests use them when they lie beside the project."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("EBT_NODE_TEST_DATA", ROOT.parent / "shared" / "data"))


def public_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not here; set EBT_NODE_TEST_DATA to the folder that holds it")
    return DATA / name
