"""Installs the real JavaScript peers of tests/peers on first use."""

import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.support.programs import need

PEERS = Path(__file__).resolve().parents[1] / "peers"


@cache
def peer_folder(name):
    """The folder of the `ssb` or `libp2p` peer, ready to run."""
    need("node", package="nodejs (Node.js 20)")
    need("npm", package="npm")
    folder = PEERS / name
    lock = (folder / "package-lock.json").read_bytes()
    installed = folder / "node_modules" / ".installed-lock"
    with FileLock(folder / ".install.lock"):
        if not installed.exists() or installed.read_bytes() != lock:
            command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
            subprocess.run(command, cwd=folder, check=True)
            installed.write_bytes(lock)
    return folder
