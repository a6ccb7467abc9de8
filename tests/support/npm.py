"""Installs the real JavaScript peers of tests/peers on first use."""

import subprocess
from functools import cache
from pathlib import Path

from tests.support.programs import need

PEERS = Path(__file__).resolve().parents[1] / "peers"


@cache
def peer_folder(name):
    """The folder of one peer, ready to run."""
    need("node", package="nodejs (Node.js 20)")
    need("npm", package="npm")
    subprocess.run([PEERS / "install", name], check=True)
    return PEERS / name
