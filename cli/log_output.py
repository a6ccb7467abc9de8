"""The node's log, on stderr: a line an event, for people or as JSON. It holds no secret."""

import contextlib
import json
import logging
import os
import queue
import re
import threading
from collections.abc import Iterator
from datetime import UTC, datetime

from ebt_node.cli.output import safe
from ebt_node.config.settings import Logging

# If nobody reads the log, lines past this many are lost, and the node goes on.
MAX_WAITING_LINES = 10_000
FLUSH_SECONDS = 2.0

_KEY = r"[A-Za-z0-9+/]{43}="
# The group is kept, and what follows it is hidden.
_SECRETS = re.compile(
    rf"(\.ed25519~|~shs:{_KEY}:)[A-Za-z0-9+/=]+"  # The seed of an invite, in both forms.
    r"|(Bearer |[?&]code=|ebt-node-[0-9a-f]+=|\bebt_(?=[\w-]{43}))[\w.~+/=-]+"
    r"|()[A-Za-z0-9+/]{86}==(?=\.ed25519)"  # A private key.
)


class Formatter(logging.Formatter):
    """Writes a log record as text or as JSON, with tokens, invites and keys hidden."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        message = _redacted(record.getMessage())
        trace = _redacted(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            time = when.isoformat(timespec="milliseconds")
            fields = {"time": time, "level": level, "message": message}
            return json.dumps(fields | ({"exception": trace} if trace else {}))
        first = f"{when.astimezone():%Y-%m-%d %H:%M:%S} {level:<7} {safe(message)}"
        return "\n".join([first, *(f"    {safe(line)}" for line in trace.splitlines())])


@contextlib.contextmanager
def logging_to_stderr(settings: Logging) -> Iterator[None]:
    """Other libraries log only their warnings and errors."""
    handler = _BackgroundHandler()
    handler.setFormatter(Formatter(as_json=settings.format == "json"))
    handler.setLevel(settings.level.upper())
    root, ours = logging.getLogger(), logging.getLogger("ebt_node")
    handlers, level = root.handlers, ours.level
    root.handlers = [handler]
    ours.setLevel(settings.level.upper())
    try:
        yield
    finally:
        root.handlers = handlers
        ours.setLevel(level)
        handler.finish()


def _redacted(text: str) -> str:
    return _SECRETS.sub(r"\1\2\3[hidden]", text)


class _BackgroundHandler(logging.Handler):
    """Writes from a thread, so that a paused terminal or a full pipe cannot stall the node."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=FLUSH_SECONDS)
            self._writer.join(FLUSH_SECONDS)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            rest = f"{line}\n".encode()
            with contextlib.suppress(OSError):
                while rest:
                    rest = rest[os.write(2, rest) :]
