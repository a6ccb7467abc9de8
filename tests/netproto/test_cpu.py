"""Connections share the event loop's time, which is virtual here."""

import asyncio
import selectors
import socket
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from ebt_node.netproto.budget import Budget
from ebt_node.netproto.cpu import TIME_SLICE, CpuAccount, CpuScheduler
from ebt_node.netproto.peer_socket import MIN_PIECE_BYTES, PeerSocket

MS = 0.001
PIECE = bytes(MIN_PIECE_BYTES)


class Machine(selectors.DefaultSelector):
    """A clock, and a selector that skips the time in which the loop would sleep."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.used = Counter()
        self.scheduler = CpuScheduler()

    def select(self, timeout=None):
        if not (ready := super().select(0)):
            self.now += timeout
        return ready

    def spend(self, name, seconds):
        self.now += seconds
        self.used[name] += seconds

    async def peer(self, name, cost, pause=0, steps=10**9):
        """Returns how late its latest step began."""
        account = CpuAccount(self.scheduler)

        async def work():
            worst = 0
            for _ in range(steps):
                due = self.now + pause
                await asyncio.sleep(pause)
                if (turn := account.turn()) is not None:
                    await turn
                worst = max(worst, self.now - due)
                self.spend(name, cost)
            return worst

        try:
            return await account.metered(work())
        finally:
            account.close()

    def run(self, first, *others):
        """Until the first is done."""

        async def main():
            tasks = [asyncio.create_task(work) for work in (first, *others)]
            return await tasks[0]

        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self)) as runner:
            return runner.run(main())

    def share(self, name):
        return self.used[name] / self.now


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(time, "monotonic", lambda: machine.now)
    monkeypatch.setattr(time, "perf_counter", lambda: machine.now)
    return machine


@pytest.mark.parametrize("cost", [0.1 * MS, 5 * MS, 500 * MS])
def test_a_lone_connection_has_the_whole_loop(machine, cost):
    machine.run(machine.peer("ann", cost, steps=200))
    assert machine.share("ann") == pytest.approx(1)


@pytest.mark.parametrize("cost", [5 * MS, 50 * MS, 500 * MS])
def test_costly_steps_win_a_connection_no_more_time_than_cheap_ones(machine, cost):
    costs = {"ann": 2 * MS, "eve": cost}
    machine.run(asyncio.sleep(50 * cost), *(machine.peer(*peer) for peer in costs.items()))
    assert [machine.share(name) for name in costs] == pytest.approx([0.5, 0.5], abs=0.07)


@pytest.mark.parametrize("flooders", [1, 3])
def test_quiet_connections_together_have_one_share_kept_free(machine, flooders):
    quiet = (machine.peer("ann", 0.001 * MS, pause=20 * MS) for _ in range(10))
    machine.run(asyncio.sleep(3), *quiet, *(machine.peer("eve", 5 * MS) for _ in range(flooders)))
    assert machine.share("eve") == pytest.approx(flooders / (flooders + 1), abs=0.08)


def test_a_flooder_has_the_whole_loop_again_when_the_others_fall_silent(machine):
    async def after_a_second():
        await machine.peer("ann", 0.1 * MS, pause=10 * MS, steps=50)
        await asyncio.sleep(0.5)
        start, used = machine.now, machine.used["eve"]
        await asyncio.sleep(1)
        return (machine.used["eve"] - used) / (machine.now - start)

    assert machine.run(after_a_second(), machine.peer("eve", 5 * MS)) == pytest.approx(1)


def test_many_tasks_of_one_connection_start_in_order_and_hold_nobody_up(machine):
    started = []

    async def flood():
        account = CpuAccount(machine.scheduler)

        async def handle(number):
            if (turn := account.turn()) is not None:
                await turn
            started.append(number)
            machine.spend("eve", MS)

        await asyncio.gather(*(account.metered(handle(number)) for number in range(200)))

    worst = machine.run(machine.peer("ann", 0.01 * MS, pause=5 * MS, steps=100), flood())
    assert started == list(range(200))
    assert worst < 3 * TIME_SLICE


def test_a_connection_with_little_work_never_yields(machine):
    async def main():
        account, turns = CpuAccount(machine.scheduler), []
        for _ in range(50):
            await asyncio.sleep(0.05)
            account.run(machine.spend, "ann", 0.5 * MS)
            turns.append(account.turn())
        return turns

    assert machine.run(main()) == [None] * 50


def test_closing_an_account_ends_every_wait(machine):
    async def main():
        account = CpuAccount(machine.scheduler)
        account.run(machine.spend, "eve", 10)
        turns = [account.turn(), account.turn()]
        account.close()
        return [turn.done() for turn in turns], account.turn()

    assert machine.run(main()) == ([True, True], None)


class CostlySocket(PeerSocket):
    """Each piece of its input takes a whole time slice."""

    def __init__(self, transport, machine):
        super().__init__(transport, 60)
        self.machine, self.handled = machine, b""

    def close(self, error=None):
        self.closed = True

    def _read(self, data):
        self.machine.spend("eve", TIME_SLICE)
        self.handled += data

    def _check_time_limits(self):
        pass


async def costly_socket(machine):
    ours, theirs = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
    reader = CostlySocket(transport, machine)
    reader.share(Budget(1 << 20))
    reader.start()
    return SimpleNamespace(reader=reader, transport=transport, theirs=theirs)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_socket_over_its_share_is_paused_and_loses_no_input(machine, is_cut):
    async def main():
        pair, data = await costly_socket(machine), PIECE + b"second" + PIECE + b"last"
        reader = pair.reader
        with pair.theirs:
            reader.data_received(data)
            assert (reader.handled, reader.paused) == (PIECE, True)
            assert (pair.transport.is_reading(), reader.held_bytes) == (False, len(PIECE) + 10)
            if not is_cut:
                await asyncio.sleep(1)
                assert (reader.paused, pair.transport.is_reading()) == (False, True)
            pair.transport.abort()
            await reader.released.wait()
        assert reader.handled == data

    machine.run(main())
