"""Counts calls and lines, for the tests that pin how work grows."""

import gc
import sys


def calls_to(monkeypatch, owner, name):
    """A list that gains the arguments of each later call to that function or method."""
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


def lines_run(work):
    """How many lines, calls and returns of Python the call takes."""
    events = 0

    def count(*event):
        nonlocal events
        events += 1
        return count

    before = sys.gettrace()
    gc.disable()  # A collection would run other code's callbacks, which would be counted.
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
        gc.enable()
    return events
