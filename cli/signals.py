"""Makes SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that it leaves no draft behind."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn, TextIO, TypeVar

# What has not unwound by then waits for something that may never come, such as a pipe.
GRACE_SECONDS = 10

Result = TypeVar("Result")

_received: int | None = None
_task: asyncio.Task[Any] | None = None


def install() -> None:
    """A signal that is ignored, as `nohup` has SIGHUP, stays so."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _stop)


def uninstall() -> None:
    for number in signal.valid_signals():
        if signal.getsignal(number) is _stop:
            signal.signal(number, signal.SIG_DFL)


def run(runner: asyncio.Runner, work: Coroutine[Any, Any, Result]) -> Result:
    """As `runner.run`, but a signal cancels the work, and then raises KeyboardInterrupt."""

    async def watched() -> Result:
        global _task
        _task = asyncio.current_task()
        try:
            return await work
        finally:
            _task = None

    before = _received
    try:
        return runner.run(watched())
    finally:
        if _received != before:
            raise KeyboardInterrupt


def die() -> NoReturn:
    """Of the signal that came, since that tells a shell to stop its loop too."""
    number = _received or signal.SIGINT
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    sys.exit(128 + number)


def drop_output(stream: TextIO | None = None) -> None:
    """Whatever is still to be printed goes nowhere, so it can neither fail nor wait."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), (stream or sys.stdout).fileno())


def _stop(number: int, _frame: object) -> None:
    global _received
    if _received is not None:  # A terminal that closes sends more than one.
        return
    _received = number
    if _task is None:
        raise KeyboardInterrupt
    drop_output()
    _task.get_loop().call_soon_threadsafe(_task.cancel)
    deadline = threading.Timer(GRACE_SECONDS, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()


if hasattr(os, "register_at_fork"):  # A pool ends its workers by SIGTERM, which must be quiet.
    os.register_at_fork(after_in_child=uninstall)
