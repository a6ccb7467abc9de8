"""What the simulator's benchmarks share: bounds, cells, and runs in a process of their own."""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

_outside_bounds = []


def expect(holds, what):
    if not holds:
        _outside_bounds.append(what)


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
    return parser


def print_tables(tables, *arguments):
    for table in tables:
        print(f"\n### {table.__name__}")
        table(*arguments)
    if _outside_bounds:
        sys.exit(f"outside their bounds: {'; '.join(_outside_bounds)}")
