"""One relay with a fleet online: `python -m benchmarks.relay [--devices N] [--seconds S]`.

The relay is `ebt-node serve`, and headquarters is an app on the library, as in the fleet guide.
Each device appends one reading a second to a private log. Headquarters reads them all with
`changes`, and signs receipts, which the relay carries back.

The devices share this process, so they are lean. Each has its own key and TCP connection, signs and
encrypts its own blocks beforehand, and drives the real EBT machine and exchange of receipts. They
have no store, and check no signature. They are enrolled already: each holds headquarters' feed, and
headquarters holds their first entries. An entry's delay counts from when it was due to be appended.

Every process runs on uvloop, as `serve` does.
"""

import argparse
import asyncio
import os
import tempfile
import time
from collections import deque
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from benchmarks.contenders import percentile, watched
from benchmarks.report import heading, machine, row
from benchmarks.worker import ON_UVLOOP, reading, run, usage
from ebt_node.cli.commands.serve import allow_more_open_files
from ebt_node.config.settings import Config
from ebt_node.errors import NetworkError
from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt import receipts as receipt_frames
from ebt_node.netproto.ebt.frames import Run
from ebt_node.netproto.ssb import transport
from ebt_node.netproto.ssb.address import parse_address, parse_caps
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.replication import clocks
from ebt_node.node.runtime import Signal
from ebt_node.node.runtime import now_ms as timestamp
from ebt_node.replication.core import Ebt
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.replication.settings import Settings
from ebt_node.sim.fleet.records import LOG, enrolment
from ebt_node.storage.archive import ndjson
from ebt_node.storage.formats import encryption, logs
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from tests.support.commands import Homes

# What docs/guides/fleet.md sets for a relay of a large fleet.
MAX_CONNECTIONS = 2000
CONNECTING_AT_ONCE = 4
# Between the first connections and the trial, so that the relay has saved each device's clock.
REST_SECONDS = 1.5 * clocks.SAVE_SECONDS
# After the last append, entries and receipts get this long to arrive.
DRAIN_SECONDS = 60


class Device:
    def __init__(self, hq, changed):
        self.me = me = Identity.generate()
        self.log = log = ids.log_key(me.id, LOG)
        self._hq, self._changed = hq, changed
        self._epoch = epoch = encryption.own_epoch(me, LOG, encryption.new_epoch_id())
        self._codec = native.NativeCodec(bool)
        self._book = ReceiptBook({(log, hq): True})
        self._ebt = Ebt(me.id, {}, Settings(), ids.author_of)
        self._exchange = ReceiptExchange(self._ebt, self._book, relays=False)
        self._link = self._receipt_link = None
        self._bodies = {me.id: [], log: []}
        for record in enrolment(me, hq, epoch, timestamp()):
            self._hold(record)
        self._prepared = deque()
        self.prepare([0])
        self.append()

    def archive(self):
        held = self._bodies.items()
        return b"".join(ndjson.archive_line(feed, body, 1) for feed, all in held for body in all)

    def prepare(self, times_ms):
        """Sign an entry for each of these times, which count from the start of the trial."""
        sequence, id, _ = self._ebt.holdings.head(self.log)
        for first, due_ms in enumerate(times_ms, sequence + 1):
            values = [reading(first) | {"due_ms": due_ms}]
            block = logs.create_block(
                self.me, LOG, id or None, first, values, timestamp(), self._epoch
            )
            self._prepared.append(block)
            id = block.id

    def append(self):
        self._hold(self._prepared.popleft())

    def unreceipted(self):
        receipt = self._book.get(self.log, self._hq)
        return len(self._bodies[self.log]) - (receipt.last if receipt else 0)

    def is_settled(self):
        return self._link.heard and self._ebt.is_level(self._link) and not self.unreceipted()

    async def connect(self, address, hq_heads, stack):
        ebt, caps = self._ebt, parse_caps(Config().caps)
        for feed, (sequence, id) in hq_heads.items():
            ebt.stored(feed, Head(sequence, bytes.fromhex(id)), 0)
        for feed in ebt.holdings.feeds():
            ebt.want(feed, 0)
        connection = await transport.dial(parse_address(address), self.me.signing_key, caps)
        stack.callback(connection.close)
        connection.start({}, {receipt_frames.METHOD: self._take_receipts})
        self._link = ebt.connect(connection.remote_id, {}, 0, dialled=True, native=True)
        self._stream = connection.open(
            native.METHOD, *native.arguments_for(ebt.holdings.feed_count)
        )
        self._receipt_stream = connection.open(receipt_frames.METHOD, receipt_frames.ARGUMENTS)
        stack.callback(asyncio.create_task(self._take_notes()).cancel)

    def _hold(self, record):
        self._bodies[record.feed].append(record.body)
        self._ebt.stored(record.feed, Head(record.last, record.id), 0)
        if self._link is not None:
            self._send()

    def _send(self):
        ebt, link = self._ebt, self._link
        while ebt.has_work(link):
            frames = ebt.take_frames(link)
            for feed, start, end in ebt.take_reads(link, 2):
                run = Run(feed, start, end, self._bodies[feed][start - 1 : end])
                frames += [run] * ebt.sending(link, run)
            for frame in frames:
                self._stream.send(self._codec.encode(frame), BodyKind.BINARY)
        self._stream.flush()

    async def _take_notes(self):
        while packets := await self._stream.receive():
            for frame in self._codec.decode(packet.body for packet in packets):
                self._ebt.on_control(self._link, frame, time.monotonic())
            self._send()
            self._changed.notify()

    async def _take_receipts(self, stream, _):
        exchange = self._exchange
        await self._changed.until(lambda: self._link.heard)
        link = exchange.connect(self._link.peer)
        with suppress(NetworkError):
            while True:
                if frames := exchange.take_frames(link):
                    self._receipt_stream.send(map(receipt_frames.encode, frames), BodyKind.BINARY)
                if not (packets := await stream.receive()):
                    return
                for frame in (receipt_frames.decode(packet.body, bool) for packet in packets):
                    if isinstance(frame, receipt_frames.Receipts):
                        for receipt in exchange.offered(frame):
                            self._book.put(receipt)
                    else:
                        exchange.on_control(link, frame)
                self._changed.notify()


async def append_for(devices, seconds, began):
    """Each appends once a second, at its own moment of that second."""
    for turn, device in enumerate(devices * seconds):
        await asyncio.sleep(began + turn / len(devices) - time.monotonic())
        device.append()
    return max(time.monotonic() - began, seconds)


async def measure(folder, count, seconds, rest):
    async with AsyncExitStack() as stack:
        hq = await stack.enter_async_context(watched(folder / "hq", members_of="me", logs="*"))
        home = stack.enter_context(Homes(folder))("relay")
        home.path.mkdir(0o700)
        limit = max(MAX_CONNECTIONS, count + 1)
        (home.path / "config.toml").write_text(f"[limits]\nmax_connections = {limit}\n")
        relay = home.serve("--members-of", hq.id, "--logs", "*")

        async def costs():
            return usage(relay.process.pid), await hq.call("stats")

        changed = Signal()
        devices = [Device(hq.id, changed) for _ in range(count)]
        archive = folder / "enrolled.ndjson"
        archive.write_bytes(b"".join(device.archive() for device in devices))
        members = [device.me.id for device in devices]
        enrolled = await hq.call("enrol", relay=relay.id, devices=members, archive=str(archive))
        await hq.call("connect", address=relay.address)
        await hq.call("sync", address=relay.address)
        await hq.call("start_reading", log=LOG)

        empty, _ = await costs()
        for start in range(0, count, CONNECTING_AT_ONCE):
            some = devices[start : start + CONNECTING_AT_ONCE]
            for device in some:
                await device.connect(relay.address, enrolled["heads"], stack)
            for device in some:
                assert await changed.within(DRAIN_SECONDS, device.is_settled), "it got no receipt"

        for number, device in enumerate(devices):
            device.prepare((second + number / count) * 1000 for second in range(seconds))
            await asyncio.sleep(0)
        await asyncio.sleep(rest)
        before = await costs()
        devices_cpu, began = time.process_time(), time.monotonic()
        took = await append_for(devices, seconds, began)
        delays = (await hq.call("delays"))["delays"]
        backlog, devices_cpu = count * seconds - len(delays), time.process_time() - devices_cpu
        after = await costs()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                for device in devices:
                    await changed.until(device.is_settled)
                while len(delays) < count * seconds:
                    delays += (await hq.call("delays"))["delays"]
        await hq.call("disconnect", peer=relay.id)
        relay_cpu, hq_cpu = (b["cpu_s"] - a["cpu_s"] for a, b in zip(before, after, strict=True))
        return {
            "entries appended a second": count * seconds / took,
            "keeps up": "yes" if backlog <= count and len(delays) == count * seconds else "no",
            "entries not yet read at the last append": backlog,
            "entries that never got a receipt": sum(device.unreceipted() for device in devices),
            "append to reader, p50 in ms": percentile(delays, 0.5) - began * 1000,
            "append to reader, p99 in ms": percentile(delays, 0.99) - began * 1000,
            "relay, % of a core": relay_cpu / took * 100,
            "relay, µs of CPU for an entry and its receipt": relay_cpu / count / seconds * 1e6,
            "relay, ms of CPU for a first connection": (before[0]["cpu_s"] - empty["cpu_s"])
            / count
            * 1000,
            "relay, peak MiB": after[0]["peak_rss_mb"],
            "headquarters, % of a core": hq_cpu / took * 100,
            "all the devices, % of a core": devices_cpu / took * 100,
        }


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000, metavar="N")
    parser.add_argument("--seconds", type=int, default=60, metavar="S")
    parser.add_argument("--rest", type=float, default=REST_SECONDS, metavar="S")
    chosen = parser.parse_args(words)
    if min(chosen.devices, chosen.seconds) < 1:
        parser.error("there must be at least one device, and one second")
    allow_more_open_files()  # The relay's process inherits it.
    os.environ[ON_UVLOOP] = "1"
    print(machine())
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
        figures = run(measure(Path(folder), chosen.devices, chosen.seconds, chosen.rest))
    heading(f"{chosen.devices:,} devices for {chosen.seconds:,} s", "")
    for name, figure in figures.items():
        row(name, figure)


if __name__ == "__main__":
    main()
