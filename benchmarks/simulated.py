"""What the simulator's benchmarks share: bounds, seeds, cells, and runs in their own process."""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from statistics import fmean

_outside_bounds = []


@dataclass
class _Seeds:
    """The seeds from 1 to `count`, of which `jobs` run at a time."""

    count: int = 5
    jobs: int = 1

    def run(self, simulate, *arguments, **settings):
        """The results with each seed, from a process of their own."""
        with ProcessPoolExecutor(self.jobs, get_context("fork")) as workers:
            futures = [
                workers.submit(forked, simulate, *arguments, seed=seed, **settings)
                for seed in range(1, self.count + 1)
            ]
            return [future.result() for future in futures]


seeds = _Seeds()


def expect(holds, what):
    if not holds:
        _outside_bounds.append(what)


def expect_each(runs, holds, what):
    """`runs` are in the order of their seeds."""
    for seed, results in enumerate(runs, 1):
        expect(holds(results), f"{what}, seed {seed}")


def spread(values, form=",.0f"):
    """The mean, with the range if that shows in this format."""
    values = list(values)
    mean, low, high = (format(value, form) for value in (fmean(values), min(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def delivered(results):
    return f"{results['delivered']:,} of {results['expected']:,}"


def delays(results):
    return [round(delay) for delay in results["latency_ms"].values()]


def forked(simulate, *arguments, **settings):
    """A run's results, with its CPU seconds and peak memory. That starts from our own."""
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        return child.submit(_timed, simulate, arguments, settings).result()


def _timed(simulate, arguments, settings):
    began = time.process_time()
    results = simulate(*arguments, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak >> (20 if sys.platform == "darwin" else 10)
    return results | {"seconds": time.process_time() - began, "mebibytes": mebibytes}


def table_parser(description, tables):
    """Its `tables` are those of the given functions that the user names, in the user's order."""
    by_name = {table.__name__: table for table in tables}

    def table(name):
        if name not in by_name:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(by_name)}")
        return by_name[name]

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", type=table, default=tables, help=", ".join(by_name))
    parser.add_argument("--seeds", type=_count, default=seeds.count, help="how many, from 1")
    parser.add_argument("--jobs", type=_count, default=seeds.jobs, help="seeds that run at a time")
    return parser


def _count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def print_tables(options, *arguments):
    seeds.count, seeds.jobs = options.seeds, options.jobs
    for table in options.tables:
        print(f"\n### {table.__name__}")
        table(*arguments)
    if _outside_bounds:
        sys.exit(f"outside their bounds: {'; '.join(_outside_bounds)}")
