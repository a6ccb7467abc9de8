"""`ebt-node pipeline`: the Spark jobs. Each checks its arguments before it waits for a JVM."""

import signal
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from functools import wraps
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import click

from ebt_node.cli.command import command, common_options
from ebt_node.cli.parameters import FEED_OR_LOG, FILE, FOLDER, LOG, WHOLE_FEED, WHOLE_FEED_OR_LOG
from ebt_node.errors import EbtError, InvalidInputError
from ebt_node.pipeline.paths import local_path
from ebt_node.pipeline.requirements import require_packages

if TYPE_CHECKING:
    from ebt_node.cli.app import App
    from ebt_node.cli.pipeline_job import Job

DEFAULT_GRID = ("router=floodsub,gossipsub,episub", "nodes=25,50,100")


class _LocalPath(click.Path):
    """Refuses a URL or an empty text, which would pass for a path once it was a `Path`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return local_path(value)


_PATH = _LocalPath()
_AS = click.option(
    "--as", "as_home", type=_PATH, metavar="HOME", help="Decrypt the logs that this node may read."
)
_HONOUR_TRIMS = click.option(
    "--honour-trims", is_flag=True, help="Also delete what authors have trimmed everywhere."
)
_HOPS = click.option(
    "--hops", type=click.IntRange(0), default=2, show_default=True, help="How far from FEED to go."
)


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{text!r} is no time such as 2026-01-31 or 2026-01-31T08:00Z.") from None


@click.group()
@common_options
def pipeline() -> None:
    """Verify, store and analyse whole networks of feeds, on Spark."""


def _job(run: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that every job takes, and passes them as one `Job`."""

    @click.option(
        "--lake",
        default="lake",
        envvar="EBT_NODE_LAKE",
        show_default=True,
        metavar="DIR",
        type=FOLDER,
        help="The folder of Delta tables, or s3://BUCKET/PREFIX.",
    )
    @click.option(
        "--master",
        metavar="URL",
        help="Spark's master, or sc://HOST:PORT.  [default: local, all cores]",
    )
    @click.option("--conf", multiple=True, metavar="KEY=VALUE", help="A Spark setting. Repeatable.")
    @wraps(run)
    def with_job(
        app: "App", lake: str, master: str | None, conf: tuple[str, ...], **own: Any
    ) -> None:
        from ebt_node.cli.pipeline_job import Job

        require_packages()
        run(Job(app, lake, master, dict(_pair("--conf", text) for text in conf)), **own)

    return with_job


@command(group=pipeline)
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...", type=FILE)
@_AS
@_HONOUR_TRIMS
@_job
def ingest(job: "Job", sources: tuple[str, ...], as_home: Path | None, honour_trims: bool) -> None:
    """Verify archives, folders of them and node homes into the lake."""
    from ebt_node.pipeline import ingesting
    from ebt_node.pipeline.lake import Lake
    from ebt_node.pipeline.sources import checked_paths

    checked_paths(sources, Lake(job.lake).place)
    _check_identity(as_home)
    with job.spark() as spark:
        done = ingesting.ingest(
            spark, job.lake, *sources, as_home=as_home, honour_trims=honour_trims
        )
    job.show(done.counts)
    if any(done.counts[name] for name in ("rejected", "forks", "gaps")):
        job.app.out.say("For the causes and places, run `ebt-node pipeline report`.")
    _explain_closed(job, done.counts["closed"], as_home)
    if done.unread:
        raise EbtError(f"all went in but for what cannot be read of {_first_of(done.unread)}")


@command(group=pipeline)
@click.argument("node", metavar="HOME", type=FOLDER)
@click.option("--once", is_flag=True, help="Stop when the lake is level.")
@click.option(
    "--token-file", type=_PATH, metavar="FILE", help="A token of the node, if HOME is its URL."
)
@_AS
@_HONOUR_TRIMS
@_job
def stream(job: "Job", node: str, once: bool, **options: Any) -> None:
    """Keep the lake level with a node, until SIGINT or SIGTERM.

    HOME is the node's folder, or the URL of its HTTP API.
    """
    from ebt_node.pipeline import stream_sources, streaming
    from ebt_node.pipeline.lake import Lake

    lake = Lake(job.lake)
    _check_identity(options["as_home"])
    # So the node keeps what arrives while Spark starts.
    streaming.Checkpoint(lake, stream_sources.source_at(node, options["token_file"])).hold()
    totals = Counter(dict.fromkeys(("read", "added", "duplicates", "rejected"), 0))
    stopping = Event()

    def on_batch(counts: dict[str, int]) -> None:
        totals.update(counts)
        if not once:
            job.app.out.result(counts, ", ".join(f"{name} {n:,}" for name, n in counts.items()))

    def stop(*_: object) -> None:
        if not stopping.is_set():
            stopping.set()
            raise KeyboardInterrupt

    try:
        with job.spark() as spark, ExitStack() as handlers:
            for number in () if once else (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, stop))
            options |= {"on_batch": on_batch, "should_stop": stopping.is_set}
            streaming.stream(spark, job.lake, node, once=once, **options)
    except BaseException:
        if stopping.is_set():  # The signal may also have ended the JVM, or broken a call to it.
            return
        raise
    if not once:
        return
    whole = lake.totals()
    job.show({**totals, **whole})
    _explain_closed(job, whole["closed"], options["as_home"])
    if totals["lost"]:
        raise EbtError("all went in but for what the node dropped before it was read")


@command(group=pipeline)
@click.argument("query")
@click.option(
    "--feed", metavar="FEED", type=FEED_OR_LOG, help="Read only this author's messages and entries."
)
@click.option("--log", metavar="NAME", type=LOG, help="Read only the logs with this name.")
@click.option(
    "--since", type=_time, metavar="TIME", help="Read only from this time, as 2026-01-31T08:00."
)
@click.option("--until", type=_time, metavar="TIME", help="Read only what is earlier than this.")
@_job
def sql(job: "Job", query: str, feed: str | None, **narrowing: Any) -> None:
    """Run Spark SQL over the lake's tables, and print a row a line. Times are in UTC."""
    from ebt_node.cli.pipeline_job import print_rows
    from ebt_node.pipeline import querying
    from ebt_node.pipeline.lake import Lake

    author = None if feed is None else _feed(feed, job.app.home.path)
    Lake.existing(job.lake)
    with job.spark() as spark:
        print_rows(job.app.out, querying.sql(spark, job.lake, query, feed=author, **narrowing))


@command(group=pipeline)
@click.argument("feed", type=WHOLE_FEED_OR_LOG)
@click.option(
    "--log", metavar="NAME", type=LOG, help="Only this log, not the feed with all its logs."
)
@_job
def forget(job: "Job", feed: str, log: str | None) -> None:
    """Delete a feed from every table and file of the lake, and keep it out."""
    from ebt_node.pipeline import forgetting
    from ebt_node.pipeline.lake import Lake

    forgetting.tombstone_for(author := _feed(feed, job.app.home.path), log)
    Lake.existing(job.lake)
    with job.spark() as spark:
        counts = forgetting.forget(spark, job.lake, author, log)
    job.show(counts)
    if not counts["messages"]:
        job.app.out.say("The lake held nothing of it, and will keep it out. Check the name.")


@command(group=pipeline)
@click.option(
    "--from",
    "roots",
    multiple=True,
    required=True,
    metavar="FEED",
    type=WHOLE_FEED,
    help="A root. Repeatable.",
)
@_HOPS
@_job
def graph(job: "Job", roots: tuple[str, ...], hops: int) -> None:
    """Write the follow and block edges, and the hop distances from FEED."""
    from ebt_node.pipeline import follow_graph
    from ebt_node.pipeline.lake import Lake

    feeds = [_feed(root, job.app.home.path) for root in roots]
    lake = Lake.existing(job.lake)
    with job.spark() as spark:
        counts = follow_graph.graph(spark, job.lake, feeds, hops).counts
    job.show(counts)
    job.app.out.say(f"The tables `edges` and `hops` are in {lake.place}.")


@command(group=pipeline)
@click.option(
    "--output", type=_PATH, default="report.html", show_default=True, help="The page to write."
)
@_job
def report(job: "Job", output: Path) -> None:
    """Write one HTML page on the lake's activity, coverage and health."""
    from ebt_node.pipeline import report_page, reporting
    from ebt_node.pipeline.lake import Lake

    report_page.checked_path(Lake.existing(job.lake), output)
    with job.spark() as spark:
        counts = reporting.report(spark, job.lake, output).counts
    job.show({**counts, "output": str(output)})


@command(group=pipeline)
@click.argument("folder", type=_PATH, metavar="HOME")
@click.option(
    "--from",
    "roots",
    multiple=True,
    metavar="FEED",
    type=WHOLE_FEED,
    help="Only feeds near this one. Repeatable.",
)
@_HOPS
@click.option("--trust-lake", is_flag=True, help="Do not check the signatures again.")
@_job
def load(job: "Job", folder: Path, roots: tuple[str, ...], hops: int, trust_lake: bool) -> None:
    """Fill a node, which is made if need be, with the lake's unbroken chains."""
    from ebt_node.cli.app import App
    from ebt_node.cli.pipeline_job import load_through
    from ebt_node.pipeline import loading, store_reader
    from ebt_node.pipeline.lake import Lake
    from ebt_node.storage.files.home import Home

    hops_source = click.get_current_context().get_parameter_source("hops")
    if not roots and hops_source is not click.core.ParameterSource.DEFAULT:
        raise click.UsageError("--hops needs --from, the feed to count from")
    feeds = [_feed(root, folder) for root in roots] or None
    lake, node = Lake.existing(job.lake), App(Home.at(folder), job.app.out, {})
    with closing(node), job.spark() as spark:
        if node.is_served():
            chosen = loading.choose(spark, lake, store_reader.state_of(node.home), feeds, hops)
            done = load_through(node, lake, chosen)
        else:
            done = loading.load(spark, job.lake, folder, feeds, hops, trust_lake=trust_lake)
    job.show(done.counts)
    if done.refused:
        raise EbtError(f"all is loaded but for part of {_first_of(done.refused)}")


@command(group=pipeline)
@click.argument("scenario", default="broadcast")
@click.option(
    "--grid",
    multiple=True,
    metavar="NAME=A,B,...",
    help="An option of `ebt-node sim SCENARIO`, and its values. Repeatable.",
)
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="Runs a point.")
@click.option("--metric", "metrics", multiple=True, help="A figure to show. Repeatable.")
@click.option("--plot", type=_PATH, help="A .png, .svg or .pdf.  [default: sweep.png in the lake]")
@_job
def sweep(
    job: "Job",
    scenario: str,
    grid: tuple[str, ...],
    seeds: int,
    metrics: tuple[str, ...],
    plot: Path | None,
) -> None:
    """Run the simulator over a grid of settings and seeds, into a table and a plot."""
    from ebt_node.pipeline import sweep_plot, sweeping
    from ebt_node.pipeline.lake import Lake

    axes: dict[str, list[str]] = {}
    for text in grid or (DEFAULT_GRID if scenario == "broadcast" else ()):
        name, values = _pair("--grid", text)
        axes.setdefault(name, []).extend(value.strip() for value in values.split(","))
    points = sweeping.checked_points(scenario, axes, seeds)
    if plot is not None:
        sweep_plot.check_path(plot)
    lake = Lake(job.lake)
    plot = lake.check_output(plot or Path("" if lake.place.on_s3 else lake.place.path, "sweep.png"))
    with job.spark() as spark:
        runs = sweeping.sweep(spark, job.lake, scenario, axes, seeds, plot=plot, metrics=metrics)
        summary = sweeping.summary(runs, points)
    means = [(at, {name: spread.mean for name, spread in of.items()}) for at, of in summary]
    if job.app.out.as_json:
        rows = [{"settings": point, "means": figures} for point, figures in means]
        job.show({"runs": len(points) * seeds, "plot": str(plot), "points": rows})
        return
    shown = sweep_plot.chosen_metrics(summary, metrics)
    job.app.out.table(
        [*points[0], *shown],
        [[*point.values(), *(_rounded(of.get(name)) for name in shown)] for point, of in means],
    )
    job.app.out.say(f"These are means. The runs are in the table `sweeps`, and the plot is {plot}.")


@command(group=pipeline)
@_job
def compact(job: "Job") -> None:
    """Merge the lake's small files. The old ones stay until `clean`."""
    from ebt_node.pipeline import upkeep

    with job.progress():
        counts = upkeep.compact(job.lake)
    job.show(counts)


@command(group=pipeline)
@click.option(
    "--keep-hours",
    type=click.IntRange(0),
    default=168,
    show_default=True,
    help="Spare newer files, which a reader may still be using.",
)
@_job
def clean(job: "Job", keep_hours: int) -> None:
    """Delete the files that the lake no longer needs."""
    from ebt_node.pipeline import upkeep

    with job.progress():
        counts = upkeep.clean(job.lake, keep_hours)
    job.show(counts)


def _first_of(causes: dict[str, str]) -> str:
    name, cause = min(causes.items())
    others = f" and {len(causes) - 1:,} more" * (len(causes) > 1)
    return f"{name}{others}: {cause}"


def _check_identity(home: Path | None) -> None:
    from ebt_node.pipeline.keys import Keys

    if home is not None:
        Keys(home)


def _explain_closed(job: "Job", closed: int, as_home: Path | None) -> None:
    if closed and as_home is None:
        job.app.out.say("To put private entries in `entries`, add --as with the home of a reader.")
    elif closed:
        job.app.out.say("The table `closed` lists the entries that this node has no key to.")


def _rounded(figure: float | None) -> str | None:
    return None if figure is None else f"{figure:,.3f}".rstrip("0").rstrip(".")


def _pair(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise click.BadParameter(f"{text!r} is not of the form NAME=VALUE", param_hint=flag)
    return name.strip(), value


def _feed(text: str, home: Path) -> str:
    from ebt_node.storage.files.home import Home
    from ebt_node.storage.keys import ids
    from ebt_node.storage.keys.identity import read_secret

    if text.strip() != "me":
        return ids.parse_feed_id(text)
    secret = Home.at(home).secret
    if not secret.exists():
        raise InvalidInputError(f"{home} has no identity for `me` to stand for; give a feed id")
    return read_secret(secret).id
