"""Installs the real JavaScript peers of tests/peers on first use."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

PEERS = Path(__file__).resolve().parents[1] / "peers"


@cache
def peer_folder(name):
    """The folder of the `ssb` or `libp2p` peer, ready to run."""
    if not (shutil.which("node") and shutil.which("npm")):
        notice = "Node.js 20 is not installed, so the tests against real peers cannot run"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(notice)
    folder = PEERS / name
    lock = (folder / "package-lock.json").read_bytes()
    installed = folder / "node_modules" / ".installed-lock"
    with FileLock(folder / ".install.lock"):
        if not installed.exists() or installed.read_bytes() != lock:
            command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
            subprocess.run(command, cwd=folder, check=True)
            installed.write_bytes(lock)
    return folder
