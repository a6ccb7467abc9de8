"""How long work on a store reports its progress."""

from collections.abc import Callable

# Called with what is done and the total. It may raise, to stop the work.
ReportProgress = Callable[[int, int], object]
