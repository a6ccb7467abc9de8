"""Pictures of runs. Matplotlib is slow to load, so it is imported only to draw."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebt_node.errors import InvalidInputError
from ebt_node.sim.tally import Tally, percentile
from ebt_node.storage.archive.outputs import check_output
from ebt_node.storage.files.atomic_write import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
_CURVE_POINTS = 400


@contextmanager
def panels(path: Path, title: str, rows: int, columns: int) -> Iterator[list["Axes"]]:
    """Axes to draw on, row by row. The picture is saved when the block ends."""
    from matplotlib.figure import Figure

    check_output(path)
    figure = Figure(figsize=(5.2 * columns, 3.4 * rows + 0.4), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(rows * columns)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    yield axes
    try:
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)
    except OSError as error:
        raise InvalidInputError(
            f"cannot write the plot to {path}: {error.strerror}; choose another file"
        ) from error


def plot_broadcasts(path: Path, title: str, tallies: Mapping[str, Tally]) -> None:
    with panels(path, title, 2, 2) as (speed, reach, payloads, control):
        for index, (name, tally) in enumerate(tallies.items()):
            style: dict[str, Any] = {"label": name}
            style |= {"color": COLOURS[index % 6], "linestyle": _DASHES[index % 6]}
            _draw_speed(speed, tally, style)
            shares = [100 * share for share in tally.reliabilities()]
            marker = "." if len(shares) <= 50 else ""
            reach.plot(range(1, len(shares) + 1), shares, marker=marker, **style)
        speed.set(title="How fast messages spread", ylim=(0, 103))
        speed.set(xlabel="ms since publishing", ylabel="% of expected deliveries")
        speed.set_xlim(left=0)
        speed.legend(frameon=False, loc="lower right")
        reach.set(title="How far each message gets", xlabel="message", ylabel="% of nodes")
        lowest = min(95, reach.get_ylim()[0])
        reach.set_ylim(lowest, 100 + (100 - lowest) / 30)
        reach.locator_params(axis="x", integer=True)
        _draw_costs(payloads, control, tallies)


def _draw_speed(axes: "Axes", tally: Tally, style: dict[str, Any]) -> None:
    latencies = sorted(tally.latencies)
    if not latencies:
        return
    missed = round(sum(1 - share for share in tally.reliabilities()) * len(tally.counted))
    arrived = len(latencies) / (len(latencies) + missed)
    shares = [point / _CURVE_POINTS for point in range(_CURVE_POINTS + 1)]
    times = [1000 * percentile(latencies, share) for share in shares]
    axes.plot(times, [100 * arrived * share for share in shares], **style)


def _draw_costs(payloads: "Axes", control: "Axes", tallies: Mapping[str, Tally]) -> None:
    deliveries = [max(1, sum(t.reliabilities()) * len(t.counted)) for t in tallies.values()]
    copies = [tally.sent["publish"] for tally in tallies.values()]
    others = [tally.sent.total() - tally.sent["publish"] for tally in tallies.values()]
    for axes, counts, title in (
        (payloads, copies, "Payloads sent for each delivery"),
        (control, others, "Control messages sent for each delivery"),
    ):
        costs = [count / total for count, total in zip(counts, deliveries, strict=True)]
        bars = axes.barh(list(tallies), costs, height=0.6, color=COLOURS)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=title, ylim=(max(len(costs), 3) - 0.5, -0.5))
        axes.margins(x=0.12)
        axes.grid(visible=False, axis="y")
