"""One HTTP/1.1 connection to a home's socket.

aiohttp's client would do, but importing it adds half to the time that a command takes to start.
"""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Self

import httptools

from ebt_node.errors import InvalidInputError, NotServingError, StorageError
from ebt_node.storage.files.home import Home
from ebt_node.web import home_socket

CHUNK_BYTES = 256 << 10
# Each read sets this much aside. From 128 KiB, malloc would ask the system for it every time.
READ_BYTES = 96 << 10
# How soon to try again while the node's queue of new connections is full.
RETRY_SECONDS = 0.01


def open_socket(home: Home) -> socket.socket:
    """Raises NotServingError, or BlockingIOError if the node has too many callers waiting."""
    opened = None
    try:
        opened = socket.socket(socket.AF_UNIX)
        opened.setblocking(False)
        with home_socket.address(home.socket) as address:
            opened.connect(address)
        return opened
    except OSError as error:
        if opened is None:
            raise StorageError(
                f"cannot reach the node: {error.strerror}; have fewer iterators open at once"
            ) from None
        opened.close()
        if isinstance(error, BlockingIOError):
            raise
        if isinstance(error, PermissionError):
            raise StorageError(
                f"cannot enter the home {home.path}: {error.strerror}; run as its owner"
            ) from None
        raise NotServingError(
            f"this needs a running node, and none runs in {home.path};"
            " start `ebt-node serve` there first"
        ) from None


def is_served(home: Home) -> bool:
    """Whether `serve` is running in the home."""
    try:
        open_socket(home).close()
    except NotServingError:
        return False
    except BlockingIOError:
        pass
    return True


class Connection:
    """Carries one request and its response at a time, and can then carry the next."""

    def __init__(self, opened: socket.socket) -> None:
        self._socket = opened
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._uploading: asyncio.Task[None] | None = None
        self._upload_failure: str | None = None
        self._is_closed = False
        # How many sends are under way.
        self._senders = 0
        # The loop goes on watching between requests, which spares each two system calls.
        self._is_watched = False
        self._reading: asyncio.Future[bytes] | None = None
        # Known once `receive` has returned.
        self.status = 0
        self.is_complete = self.is_reusable = False

    @classmethod
    async def open(cls, home: Home) -> Self:
        while True:
            try:
                return cls(open_socket(home))
            except BlockingIOError:
                await asyncio.sleep(RETRY_SECONDS)

    async def send(self, request: bytes) -> None:
        self.is_complete = self.is_reusable = False
        await self._send(request)

    def upload(self, file: IO[bytes]) -> None:
        """Start to send a chunked body. It goes on beside `receive`, since a refusal may come."""
        self._uploading = asyncio.create_task(self._upload(file))

    async def receive(self) -> bytes:
        """More of the response's body, and nothing at its end. Raises ConnectionError if cut."""
        while not (self._pieces or self.is_complete):
            data = b"" if self._is_closed else await self._read()
            if self._upload_failure is not None:
                raise InvalidInputError(f"cannot read the input: {self._upload_failure}")
            if not data:
                raise ConnectionResetError
            self._parser.feed_data(data)
        body = b"".join(self._pieces)
        self._pieces.clear()
        return body

    def close(self) -> None:
        """End the request at both ends, and wake whoever waits in `send` or `receive`."""
        self._is_closed = True
        self._unwatch()
        if self._reading is not None and not self._reading.done():
            self._reading.set_result(b"")
        if self._uploading is not None:
            self._uploading.cancel()
        with suppress(OSError):  # A mere close tells the node nothing while a fork has a copy.
            self._socket.shutdown(socket.SHUT_RDWR)
        if not self._senders:
            self._socket.close()

    async def _send(self, data: bytes) -> None:
        """The loop would never wake from a wait on a closed socket, so its last user closes it."""
        if self._is_closed:
            raise ConnectionAbortedError
        self._senders += 1
        try:
            await self._loop.sock_sendall(self._socket, data)
        finally:
            self._senders -= 1
            if self._is_closed:
                self.close()

    async def _upload(self, file: IO[bytes]) -> None:
        with suppress(ConnectionError):  # The node has answered or stopped, and `receive` says so.
            while True:
                try:
                    data = await _in_daemon_thread(getattr(file, "read1", file.read))
                    chunk = b"%x\r\n%b\r\n" % (len(data), data)
                except Exception as error:
                    self._upload_failure = getattr(error, "strerror", None) or str(error)
                    self.close()  # With no last chunk, the node knows that the body is not whole.
                    return
                await self._send(chunk)
                if not data:
                    return

    def _read(self) -> asyncio.Future[bytes]:
        self._reading = self._loop.create_future()
        if not self._is_watched:
            self._is_watched = True
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        return self._reading

    def _on_readable(self) -> None:
        if self._reading is None or self._reading.done():
            self._unwatch()  # What nobody has asked for stays unread, which holds the node back.
            return
        try:
            self._reading.set_result(self._socket.recv(READ_BYTES))
        except BlockingIOError:
            pass
        except OSError:
            self._reading.set_result(b"")

    def _unwatch(self) -> None:
        if self._is_watched:
            self._is_watched = False
            self._loop.remove_reader(self._socket.fileno())

    # httptools calls these three.

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.is_complete = True
        # The node may answer before an upload's end, so no request can follow one.
        self.is_reusable = self._uploading is None and self._parser.should_keep_alive()


async def _in_daemon_thread(read: Callable[[int], bytes]) -> bytes:
    """Python waits for a pool's threads as it exits, and a pipe may stay silent for ever."""
    result: Future[bytes] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(read(CHUNK_BYTES))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="ebt-node-upload", daemon=True).start()
    return await asyncio.wrap_future(result)
