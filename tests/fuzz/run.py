"""Fuzzes each parser with atheris, in a process of its own, and prints a table.

pip install atheris && python -m tests.fuzz.run [--seconds CPU_SECONDS] [GROUP_OR_PARSER ...]

An input that raises anything but an EbtError is saved under build/fuzz/faults, and the run goes on.
"""

import argparse
import os
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path("build/fuzz")


def load_targets():
    from tests.fuzz import (  # noqa: F401
        network_targets,
        private_log_targets,
        receipt_targets,
        storage_targets,
        trim_targets,
    )
    from tests.fuzz.target import TARGETS

    return TARGETS


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["ebt_node"]):
        target = load_targets()[name]
    corpus, faults = FOLDER / name, FOLDER / "faults"
    for folder in (corpus, faults):
        folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    runs, found, start = 0, set(), time.process_time()

    def run_one(data):
        nonlocal runs
        runs += 1
        try:
            target.run(data)
        except Exception as error:
            line = traceback.extract_tb(error.__traceback__)[-1].lineno
            if (fault := f"{name}-{type(error).__name__}-{line}") not in found:
                found.add(fault)
                (faults / fault).write_bytes(data)
        if (cpu := time.process_time() - start) > seconds:
            print(f"{name:22} {cpu:6.0f} {runs:11,} {len(found):6}", flush=True)
            os._exit(bool(found))  # libFuzzer itself counts only wall time.

    flags = ["-max_len=4096", "-timeout=60", "-rss_limit_mb=1024", f"-artifact_prefix={faults}/"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], run_one)
    atheris.Fuzz()


def has_faults(name, seconds):
    command = [sys.executable, "-m", __spec__.name, "--here", f"--seconds={seconds}", name]
    with (FOLDER / f"{name}.log").open("w") as log:
        if failed := subprocess.run(command, stderr=log).returncode != 0:
            print(f"{name} failed: see {log.name} and {FOLDER / 'faults'}", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chosen", nargs="*", metavar="GROUP_OR_PARSER")
    parser.add_argument("--seconds", type=float, default=180, help="for each parser")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        fuzz(options.chosen[0], options.seconds)
    targets, chosen = load_targets(), set(options.chosen)
    names = [name for name in targets if not chosen or chosen & {name, targets[name].group}]
    if not names:
        parser.error(f"choose from {', '.join(targets)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    print(f"{'parser':22} {'CPU s':>6} {'runs':>11} faults", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return any([*pool.map(lambda name: has_faults(name, options.seconds), names)])


if __name__ == "__main__":
    sys.exit(main())
