"""What `verify`, `backup` and `restore` cost, on a small store and on a large one.

Run it as `python -m benchmarks.maintenance`. Each figure is for the whole command, with its start.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.report import heading, machine, row
from ebt_node.storage.db import database
from ebt_node.storage.feeds import writing
from ebt_node.storage.formats import classic
from ebt_node.storage.keys.identity import Identity

MESSAGES_A_FEED = 1000


def run(home, *arguments):
    """Seconds, CPU seconds and peak MiB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "ebt_node.cli", "--home", home, *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def fill(store, feeds):
    with closing(database.open_writer(store)) as db:
        for _ in range(feeds):
            author, records, previous = Identity.generate(), [], None
            for sequence in range(1, MESSAGES_A_FEED + 1):
                content = {"type": "post", "text": "x" * 150}
                records.append(classic.create(author, previous, sequence, content, sequence))
                previous = records[-1].id
            with database.transaction(db):
                writing.append(db, records, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--feeds", type=int, nargs="+", default=[10, 100])
    sizes = parser.parse_args().feeds
    print(machine())
    heading("messages", "command", "seconds", "CPU seconds", "peak MiB")
    for feeds in sizes:
        with tempfile.TemporaryDirectory() as folder:
            home, copy = Path(folder, "home"), Path(folder, "copy")
            run(home, "init")
            fill(home / "store.sqlite", feeds)
            for arguments in (["verify"], ["backup", copy], ["restore", copy]):
                row(feeds * MESSAGES_A_FEED, arguments[0], *run(home, *arguments))


if __name__ == "__main__":
    main()
