"""The picture of a sweep: a panel a figure, one setting across, and lines for the others."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ebt_node.errors import InvalidInputError
from ebt_node.sim.plots import COLOURS, panels
from ebt_node.sim.settings import NetworkSettings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LINES = 12
DEFAULT_METRICS = 4

Figures = Mapping[str, tuple[float, float, float]]
Summary = Sequence[tuple[Mapping[str, str], Figures]]

_USUAL = ("redundancy", "latency_ms.p50", "latency_ms.p99", "last_hop", "duplicates", "notes")
_MAX_TICKS = 8
_MARKERS = "osD^vP"


def check_path(path: Path) -> None:
    """Refuses what the simulator would refuse for a plot of its own."""
    NetworkSettings(plot=path)


def chosen_metrics(summary: Summary, wanted: Sequence[str]) -> list[str]:
    """Those that are wanted, or else the usual ones, filled up with others that vary."""
    known = sorted({name for _, figures in summary for name in figures})
    for name in wanted:
        if name not in known:
            raise InvalidInputError(
                f"the runs are in the table sweeps, but have no figure {name!r};"
                f" choose from {', '.join(known)}"
            )
    results = [name for name in known if name not in summary[0][0]]
    varying = [name for name in results if len({row.get(name) for _, row in summary}) > 1]
    ranked = dict.fromkeys([*(name for name in _USUAL if name in known), *varying, *results])
    return list(wanted) or list(ranked)[:DEFAULT_METRICS]


def draw(path: Path, title: str, summary: Summary, wanted: Sequence[str]) -> None:
    metrics = chosen_metrics(summary, wanted)
    values = {name: {point[name] for point, _ in summary} for name in summary[0][0]}
    varied = [name for name in values if len(values[name]) > 1]
    numeric = [name for name in varied if all(map(_is_number, values[name]))]
    across = (numeric or varied or [""])[-1]
    lines: dict[str, dict[str, Figures]] = {}
    for point, figures in summary:
        label = ", ".join(f"{name} {point[name]}" for name in varied if name != across)
        lines.setdefault(label, {})[point.get(across, "")] = figures
    if len(lines) > MAX_LINES:
        title += f"; the first {MAX_LINES} of {len(lines):,} lines"
    columns = min(2, len(metrics))
    with panels(path, title, -(-len(metrics) // columns), columns) as axes:
        for panel, metric in zip(axes, metrics, strict=False):
            for index, (label, line) in enumerate(list(lines.items())[:MAX_LINES]):
                _draw_line(panel, line, metric, bool(numeric), index, label)
            panel.set(title=metric, xlabel=across)
            if numeric and len(values[across]) <= _MAX_TICKS:
                panel.set_xticks([float(value) for value in values[across]])
            panel.set_ylim(0, 1.08 * panel.get_ylim()[1])
        for panel in axes[len(metrics) :]:
            panel.set_visible(False)
        if len(lines) > 1 and (figure := axes[0].get_figure(root=True)):
            entries = axes[0].get_legend_handles_labels()
            figure.legend(*entries, loc="outside lower center", ncols=2 * columns, frameon=False)


def _draw_line(
    panel: "Axes", line: Mapping[str, Figures], metric: str, numeric: bool, index: int, label: str
) -> None:
    places = [at for at in (sorted(line, key=float) if numeric else line) if metric in line[at]]
    spreads = [line[at][metric] for at in places]
    panel.errorbar(
        [float(at) for at in places] if numeric else places,
        [mean for mean, _, _ in spreads],
        [
            [max(0, mean - least) for mean, least, _ in spreads],
            [max(0, most - mean) for mean, _, most in spreads],
        ],
        label=label,
        color=COLOURS[index % len(COLOURS)],
        marker=_MARKERS[index % len(_MARKERS)],
        linestyle=("-" if index < len(COLOURS) else "--") if numeric else "",
        capsize=3,
    )


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
