"""What the benchmarks print: the machine, and tables in Markdown."""

import os
import platform
import re
from pathlib import Path


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()},"
        f" Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"
    )


def row(*cells):
    print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def heading(*titles):
    print()
    row(*titles)
    print("|" + "---|" * len(titles))


def _cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
