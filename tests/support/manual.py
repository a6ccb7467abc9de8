"""Runs the commands that the docs show."""

import os
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.commands import COMMAND, forked_command

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_THE_COMMAND = {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks_of(page):
    return [code for _, code in FENCED.findall((ROOT / "docs/guides" / page).read_text())]


def blocks_around(page, serve):
    """A page's commands before the one that serves, and those after it. None installs."""
    blocks = [code for code in blocks_of(page) if "pip install" not in code]
    at = blocks.index(f"ebt-node {serve}\n")
    return blocks[:at], blocks[at + 1 :]


def run_in(folder, script, **variables):
    environment = os.environ | variables | WITH_THE_COMMAND
    stand_in = f'ebt-node() {{ {shlex.join(map(str, forked_command()))} "$@"; }}\n'
    command = ["bash", "-euo", "pipefail", "-c", "".join([stand_in, *script])]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)
