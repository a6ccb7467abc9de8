"""What the benchmarks print: the machine, tables in Markdown, and bar charts."""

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


def plot_bars(title, panels, path):
    """Each panel is a title, a value for each name, and the name that ours are compared to."""
    from matplotlib.figure import Figure

    heights = [len(values) for _, values, _ in panels]
    size = 8, 0.24 * sum(heights) + 0.45 * len(panels) + 0.6
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (work, values, peer) in zip(column, panels, strict=True):
        colours, labels = [], []
        for name, value in values.items():
            is_ours = name.startswith("ebt-node")
            colours.append("#2563eb" if is_ours else "#5b6472" if name == peer else "#c3c9d1")
            ratio = f"  ({value / values[peer]:.2f} ×)" if is_ours and peer in values else ""
            labels.append(_cell(value) + ratio)
        axes.bar_label(axes.barh(list(values), values.values(), color=colours), labels, padding=4)
        axes.set_title(work, loc="left", fontsize=10)
        axes.set(xlim=(0, 1.3 * max(values.values())), xticks=[], ylim=(len(values) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)


def _cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
