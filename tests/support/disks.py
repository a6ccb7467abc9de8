"""Disks that misbehave: one that is full or read-only, and one whose syncs stall or kill."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

# Runs the command that follows it, with `fault` called before each sync of a file or a folder.
_FAULTY = """
import itertools, os, runpy, sys
syncs, sync = itertools.count(1), os.fsync
def faulty(file):
    count = next(syncs)
    {fault}
    sync(file)
os.fsync = faulty
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def stalling():
    """Words before a command: at its first sync it prints a line, and waits for stdin's end."""
    fault = "if count == 1: os.write(1, b'stalled\\n'); os.read(0, 1)"
    return [sys.executable, "-c", _FAULTY.format(fault=fault)]


def dying_at(sync):
    return [sys.executable, "-c", _FAULTY.format(fault=f"if count == {sync}: os._exit(9)")]


class SmallDisk:
    """A tmpfs that only the commands with `prefix` see at `path`. The test sees it at `outside`."""

    def __init__(self, path, keeper):
        self.path = path
        self.prefix = ["nsenter", "--mount", "--target", str(keeper)]
        self.outside = Path(f"/proc/{keeper}/root{path}")

    def make_read_only(self):
        subprocess.run([*self.prefix, "mount", "-o", "remount,ro", self.path], check=True)

    def fill(self):
        with open(self.outside / "ballast", "wb", 0) as file, pytest.raises(OSError, match="space"):
            while True:
                file.write(bytes(4096))


@contextmanager
def small_disk(path):
    if os.geteuid() != 0:
        pytest.skip("a mount namespace needs root")
    path.mkdir()
    script = 'mount -t tmpfs -o size=8m none "$0" && echo mounted && exec cat'
    command = ["unshare", "--mount", "sh", "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("cannot mount a tmpfs")
        yield SmallDisk(path, keeper.pid)
