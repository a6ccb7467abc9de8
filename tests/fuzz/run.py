"""Fuzzes each group of parsers with atheris, one process at a time, and prints a table.

pip install atheris && python -m tests.fuzz.run [--seconds CPU_SECONDS] [GROUP_OR_PARSER ...]

An input that raises anything but an EbtError is saved under build/fuzz/faults, and the run goes on.
"""

import argparse
import os
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

GROUPS = ("records", "files", "typed", "ssb", "topics", "logs", "rooms")
FOLDER = Path("build/fuzz")


def fuzz(group, seconds):
    """An input's first byte chooses the parser."""
    import atheris

    with atheris.instrument_imports(include=["ebt_node"]):
        from tests.fuzz import (  # noqa: F401
            network_targets,
            private_log_targets,
            receipt_targets,
            storage_targets,
            trim_targets,
        )
    from tests.fuzz.target import TARGETS

    names = [name for name, target in TARGETS.items() if group in (target.group, name)]
    corpus, faults = FOLDER / group, FOLDER / "faults"
    for folder in (corpus, faults):
        folder.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names):
        for number, seed in enumerate(TARGETS[name].seeds):
            (corpus / f"{name}-{number}").write_bytes(bytes([index]) + seed)
    runs, found = Counter(), set()
    start, start_cpu = time.monotonic(), time.process_time()

    def run_one(data):
        name = names[data[0] % len(names) if data else 0]
        runs[name] += 1
        try:
            TARGETS[name].run(data[1:])
        except Exception as error:
            line = traceback.extract_tb(error.__traceback__)[-1].lineno
            if (fault := f"{name}-{type(error).__name__}-{line}") not in found:
                found.add(fault)
                (faults / fault).write_bytes(data[1:])
        if (cpu := time.process_time() - start_cpu) > seconds:
            print(
                f"{group:8} {len(names):7} {cpu:6.0f} {time.monotonic() - start:6.0f}"
                f" {runs.total():10,} {min(runs[name] for name in names):11,} {len(found):6}",
                flush=True,
            )
            os._exit(bool(found))  # libFuzzer itself counts only wall time.

    flags = ["-max_len=4096", "-timeout=60", "-rss_limit_mb=1024", f"-artifact_prefix={faults}/"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], run_one)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=", ".join(GROUPS))
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        fuzz(options.groups[0], options.seconds)
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("group    targets  CPU s wall s       runs fewest runs faults", flush=True)
    failed = False
    for group in options.groups:
        command = [sys.executable, "-m", __spec__.name, "--here", f"--seconds={options.seconds}"]
        with (FOLDER / f"{group}.log").open("w") as log:
            if subprocess.run([*command, group], stderr=log).returncode:
                failed = True
                print(f"{group} failed: see {log.name} and {FOLDER / 'faults'}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
