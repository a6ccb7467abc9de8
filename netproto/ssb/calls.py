"""The calls and streams of one connection: ours that await the peer, and those that we serve."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ebt_node.errors import EbtError, NetworkError
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.muxrpc import END, STREAM, BodyKind, Packet, Request, Run
from ebt_node.netproto.ssb.muxrpc_socket import MuxrpcSocket
from ebt_node.netproto.ssb.stream import Stream

CallHandler = Callable[[list[Any]], Awaitable[object]]
StreamHandler = Callable[[Stream, list[Any]], Awaitable[None]]

MAX_REORDERED_CALLS = 256
# About what Python spends on a handler's tasks, and on each item of its arguments.
HANDLER_BYTES = 8 << 10
ITEM_BYTES = 128

log = logging.getLogger(__name__)


class CallNumbers:
    """Tells a new stream from a late packet of an ended one, without remembering each that ended.

    A peer counts upwards, but one with threads may send its calls slightly out of order.
    """

    def __init__(self) -> None:
        self._highest = 0
        self._seen = 1  # Bit n stands for the number `_highest - n`.

    def claim(self, number: int) -> bool:
        """True the first time that a number is seen."""
        if number > self._highest:
            self._seen <<= min(number - self._highest, MAX_REORDERED_CALLS)
            self._seen &= (1 << MAX_REORDERED_CALLS) - 1
            self._highest = number
        age = self._highest - number
        if age >= MAX_REORDERED_CALLS or self._seen >> age & 1:
            return False
        self._seen |= 1 << age
        return True


class Calls:
    """Routes each packet to its call or stream, and runs a handler for each new request.

    Tables are keyed by the number that our packets carry, the negative of the peer's.
    """

    def __init__(self, socket: MuxrpcSocket) -> None:
        self.call_handlers: Mapping[str, CallHandler] = {}
        self.stream_handlers: Mapping[str, StreamHandler] = {}
        self.max_calls = socket.limits.max_calls
        self._socket = socket
        self._limits = socket.limits
        self._last_number = 0
        self._peer_numbers = CallNumbers()
        self._answers: dict[int, asyncio.Future[Run | None]] = {}
        self._streams: dict[int, Stream] = {}  # Not yet ended.
        self._call_tasks: set[asyncio.Task[None]] = set()
        self._stream_tasks: dict[asyncio.Task[None], Stream] = {}
        self._request_bytes = 0
        self._held_starts: dict[asyncio.Future[None], None] = {}  # In arrival order.

    @property
    def tasks(self) -> set[asyncio.Task[None]]:
        return {*self._call_tasks, *self._stream_tasks}

    async def call(self, name: str, args: Sequence[object]) -> Any:
        number = self._request(name, args, "async", BodyKind.JSON)
        run = None
        if not self._socket.closed:
            self._answers[number] = asyncio.get_running_loop().create_future()
            try:
                run = await self._answers[number]
            finally:
                del self._answers[number]
        if run is None:
            raise self._socket.error or NetworkError(
                f"the connection closed before {name} returned"
            )
        if run.flags & END:
            raise muxrpc.decode_error(name, run.packets[0])
        return muxrpc.decode_result(run.packets[0])

    def open(self, name: str, args: Sequence[object], kind: str) -> Stream:
        number = self._request(name, args, kind, STREAM | BodyKind.JSON)
        stream = self._add_stream(number, name, readable=kind != "sink")
        if self._socket.closed:
            stream.finish(self._socket.error)
        return stream

    def on_run(self, run: Run) -> None:
        # scuttlego sets the stream flag on every error, also on the answer to a call.
        if run.flags & STREAM and -run.number not in self._answers:
            self._on_stream_packets(run)
            if self._socket.inbox_full:
                self._release_starts()
        elif run.number < 0:
            answer = self._answers.get(-run.number)
            if answer is not None and not answer.done():
                answer.set_result(run)
        elif run.number > 0 and not run.flags & END and self._peer_numbers.claim(run.number):
            self._accept_call(-run.number, run.packets[0])

    def on_inbox_stuck(self) -> None:
        for stream in {*self._streams.values(), *self._stream_tasks.values()}:
            stream.drop_if_ignored()

    def on_close(self, error: NetworkError | None) -> None:
        for stream in list(self._streams.values()):
            stream.finish(error)
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)
        # One turn later, so that a handler waiting in `receive` still gets the last packets.
        for task in self.tasks:
            task.get_loop().call_soon(task.cancel)

    def _request(self, name: str, args: Sequence[object], kind: str, flags: int) -> int:
        self._last_number += 1
        self._socket.send(self._last_number, flags, [muxrpc.encode_request(name, args, kind)])
        return self._last_number

    def _add_stream(self, number: int, name: str, *, readable: bool) -> Stream:
        stream = Stream(self._socket, number, name, readable=readable, on_end=self._streams.pop)
        self._streams[number] = stream
        return stream

    def _on_stream_packets(self, run: Run) -> None:
        stream = self._streams.get(-run.number)
        if stream is not None:
            if run.flags & END:
                stream.deliver_end(run.packets[0])
            else:
                stream.deliver(run.packets)
        elif run.number > 0 and not run.flags & END and self._peer_numbers.claim(run.number):
            self._accept_stream(-run.number, run.packets)

    def _accept_call(self, number: int, packet: Packet) -> None:
        busy = len(self._call_tasks) >= self.max_calls
        request = self._screen(packet, self.call_handlers, busy=busy)
        if isinstance(request, str):
            self._refuse(number, 0, request)
            return
        task = asyncio.create_task(self._socket.cpu.metered(self._serve_call(number, request)))
        self._call_tasks.add(task)
        self._hold_request(task, packet.body)

    def _accept_stream(self, number: int, packets: list[Packet]) -> None:
        busy = len(self._stream_tasks) >= self._limits.max_streams
        request = self._screen(packets[0], self.stream_handlers, busy=busy)
        if isinstance(request, str):
            self._refuse(number, STREAM, request)
            return
        stream = self._add_stream(number, request.name, readable=request.kind != "source")
        task = asyncio.create_task(self._socket.cpu.metered(self._serve_stream(stream, request)))
        self._stream_tasks[task] = stream
        stream.deliver(packets[1:])
        self._hold_request(task, packets[0].body)

    def _screen(
        self, packet: Packet, handlers: Mapping[str, object], *, busy: bool
    ) -> Request | str:
        """The request, or the reason to refuse it."""
        if self._request_bytes + len(packet.body) > self._limits.max_request_bytes:
            return f"the arguments of calls under way exceed {self._limits.max_request_bytes} bytes"
        request = muxrpc.decode_request(packet)
        if request is None:
            return "a call needs a name and a list of args"
        if request.name not in handlers:
            return muxrpc.unknown_method(request.name)
        return "too many calls at once; try again when some have ended" if busy else request

    def _refuse(self, number: int, flags: int, reason: str) -> None:
        self._socket.reply(number, flags | END | BodyKind.JSON, muxrpc.encode_error(reason))

    def _hold_request(self, task: asyncio.Task[None], body: bytes) -> None:
        cost = HANDLER_BYTES + len(body) + ITEM_BYTES * sum(muxrpc.count_json_items(body))
        task.add_done_callback(partial(self._release_request, len(body), cost))
        self._request_bytes += len(body)
        self._socket.count_served(cost)

    def _release_request(self, size: int, cost: int, task: asyncio.Task[None]) -> None:
        self._socket.count_served(-cost)
        self._request_bytes -= size
        self._call_tasks.discard(task)
        if (stream := self._stream_tasks.pop(task, None)) is not None:
            stream.end()

    async def _serve_call(self, number: int, request: Request) -> None:
        await self._wait_to_start()
        try:
            result = muxrpc.encode_result(await self.call_handlers[request.name](request.args))
            self._socket.reply(number, result.kind, result.body)
        except Exception as error:
            self._refuse(number, 0, _explain(request.name, error))

    async def _serve_stream(self, stream: Stream, request: Request) -> None:
        await self._wait_to_start()
        try:
            await self.stream_handlers[request.name](stream, request.args)
        except Exception as error:
            stream.end(_explain(request.name, error))

    async def _wait_to_start(self) -> None:
        """No work is started for a peer that is over its share, or is not reading the results."""
        await self._wait_for_cpu()
        while await self._wait_for_outbox():
            # Those that got the CPU before this one may have filled the outbox again.
            if not (await self._wait_for_cpu() and self._socket.outbox.full):
                return

    async def _wait_for_cpu(self) -> bool:
        """True if it had to wait."""
        if (turn := self._socket.cpu.turn()) is not None:
            await turn
        return turn is not None

    async def _wait_for_outbox(self) -> bool:
        """True if it had to wait."""
        if self._socket.inbox_full or (turn := self._socket.outbox.turn()) is None:
            return False
        self._held_starts[turn] = None
        try:
            await turn
        finally:
            self._held_starts.pop(turn, None)
        return True

    def _release_starts(self) -> None:
        """Only handlers can empty a full inbox, and the peer may be waiting for just that."""
        for turn in self._held_starts:
            if not turn.done():
                turn.set_result(None)
        self._held_starts.clear()


def _explain(name: str, error: Exception) -> str:
    """What the peer may know of a handler's failure."""
    if isinstance(error, EbtError):
        return str(error)
    log.error("the handler of %s failed", name, exc_info=error)
    return "internal error"
