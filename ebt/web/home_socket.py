"""What both ends of the file `socket` in a home agree on.

It serves the routes of the HTTP API to the home's owner, who needs no token. It adds the
operations that are `SOCKET_ONLY`, the class of each error, and callbacks. A GET may give its
parameters as a JSON body, since a query cannot carry every value.

A request with `CALLBACKS_HEADER` is answered by a run of msgpack pairs, each a name and a payload.
The name of a callback comes with its arguments, as a JSON array. `RESULT` comes with the result or
with one item of a stream, as JSON unless it is bytes. `ERROR` comes last, if the call fails.

The callbacks and the `SOCKET_ONLY` operations are private, and may change between versions.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

# Names the callbacks that the caller wants, with spaces between them.
CALLBACKS_HEADER = "Ebt-Callbacks"
CALLBACKS_MEDIA_TYPE = "application/vnd.msgpack"
RESULT, ERROR = "result", "error"
# The callback that every operation has: see `Call.notice`.
NOTICE = "notice"
# The network that the caller expects the node to be on, as its `caps`.
NETWORK_HEADER = "Ebt-Network"

MAX_BODY_BYTES = 1 << 30
# A socket's address holds 108 bytes on Linux, and 104 on macOS.
MAX_PATH_BYTES = 100


@contextmanager
def address(path: Path) -> Iterator[str]:
    """A name by which to bind or connect. A path too long for a socket is reached by a link."""
    if len(os.fsencode(path)) <= MAX_PATH_BYTES:
        yield os.fspath(path)
        return
    with TemporaryDirectory() as folder:
        link = Path(folder, "home")
        link.symlink_to(path.parent)
        yield os.fspath(link / path.name)
