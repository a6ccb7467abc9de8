"""Runs a simulation, and reports how far it has got."""

import gc
from collections.abc import Callable

from ebt_node.sim.clock import Clock

# Told the share of the run that is done, from 0 to 1.
Progress = Callable[[float], None]

_STEPS = 200


def run_with_progress(clock: Clock, seconds: float, progress: Progress) -> None:
    start, was_collecting = clock.now, gc.isenabled()
    # The collector would walk millions of live objects again and again, and find almost nothing.
    gc.disable()
    try:
        for step in range(1, _STEPS + 1):
            clock.run_to(start + seconds * (step / _STEPS))
            gc.collect(0)  # Only what this step made, so each object is walked once.
            progress(step / _STEPS)
    finally:
        if was_collecting:
            gc.enable()


def part_of(progress: Progress, index: int, parts: int) -> Progress:
    """Reports one of several equal runs."""
    return lambda share: progress((index + share) / parts)
