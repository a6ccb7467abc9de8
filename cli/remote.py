"""Calls an operation on the node that `serve` is running. See `ebt_node.web.wire`."""

import contextlib
import http.client
import io
import json
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, cast

from ebt_node.errors import EbtError, InvalidInputError, StorageError
from ebt_node.storage.files.home import Home
from ebt_node.web import wire
from ebt_node.web.operation import Operation

_CHUNK_BYTES = 256 << 10


class NodeStoppedError(EbtError):
    """The running node went away in the middle of a call."""


def dial(home: Home) -> socket.socket | None:
    """A connection to the node that is serving this home, if one is."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with wire.socket_address(home.socket) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise StorageError(
                f"cannot enter the home {home.path}: {error.strerror}; run as its owner"
            ) from None
        return None
    return connection


def run(
    connection: socket.socket,
    operation: Operation,
    arguments: Mapping[str, Any],
    listeners: Mapping[bytes, Callable[[Any], object]],
    caps: str | None,
) -> None:
    """Pass what each frame holds to the listener for its mark. `caps` must be the node's."""
    with connection:
        for mark, value in _frames(connection, operation, dict(arguments), caps):
            if mark == wire.FAILURE:
                raise wire.error_from(value)
            if mark == wire.END:
                return
            listeners[mark](value)
    raise NodeStoppedError("the node stopped before it was done; look at what it holds, then retry")


def _frames(
    connection: socket.socket, operation: Operation, arguments: dict[str, Any], caps: str | None
) -> Iterator[tuple[bytes, Any]]:
    """They simply end if the connection does."""
    body = operation.body
    upload = arguments.pop(body.name) if body is not None and body.is_upload else None
    head = json.dumps([arguments, caps]).encode()
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    sender = None if upload is None else _Sender(connection, upload)
    with contextlib.suppress(OSError, http.client.HTTPException):
        headers = {wire.ARGUMENTS_HEADER: str(len(head))}
        if sender is None:
            client.request("POST", wire.CALL_PATH + operation.name, head, headers)
        else:
            headers["Transfer-Encoding"] = "chunked"
            client.request("POST", wire.CALL_PATH + operation.name, _chunk(head), headers)
            sender.start()
        with client.getresponse() as response:
            answer = io.BufferedReader(_AsItArrives(response), _CHUNK_BYTES)
            while (line := answer.readline()).endswith(b"\n"):
                mark, value = line[:1], wire.loads(line[1:])
                yield mark, answer.read(value) if mark == wire.BYTES else value
    if sender is not None and sender.failure is not None:
        raise InvalidInputError(f"cannot read the input: {sender.failure}")


class _Sender(threading.Thread):
    """Sends an upload while the answer is read, so that a refusal need not wait for its end."""

    def __init__(self, connection: socket.socket, upload: IO[bytes]) -> None:
        super().__init__(name="ebt-node-upload", daemon=True)  # It may wait on stdin for ever.
        self.failure: str | None = None
        self._connection = connection
        self._upload = upload

    def run(self) -> None:
        with contextlib.suppress(OSError):  # The node has answered or stopped, and says which.
            while data := self._read():
                self._connection.sendall(_chunk(data))
            if self.failure is None:
                self._connection.sendall(_chunk(b""))
            else:
                self._connection.shutdown(socket.SHUT_RDWR)  # So that no part passes for the whole.

    def _read(self) -> bytes:
        try:
            return self._upload.read(_CHUNK_BYTES)
        except (OSError, ValueError) as error:
            self.failure = getattr(error, "strerror", None) or str(error)
            return b""


def _chunk(data: bytes) -> bytes:
    """In HTTP's chunked encoding, where an empty one ends the body."""
    return b"%x\r\n%b\r\n" % (len(data), data)


class _AsItArrives(io.RawIOBase):
    """A response's own `readline` is slow, and its `readinto` waits to fill the buffer."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._response.read1(len(buffer))
        cast(memoryview, buffer)[: len(chunk)] = chunk
        return len(chunk)
