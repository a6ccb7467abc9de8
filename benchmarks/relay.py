"""One relay with a fleet online: `python -m benchmarks.relay [--devices N] [--seconds S]`.

The relay and headquarters are whole nodes, each with its own process, set up as in docs/fleet.md.
Each device appends one reading a second to a private log. Headquarters reads them all with
`changes`, and signs receipts, which the relay carries back.

The devices share this process, so they are lean. Each has its own key and TCP connection, signs and
encrypts its own blocks, and drives the real EBT machine and exchange of receipts. They have no
store, and check no signature. They are enrolled already: each holds headquarters' feed, and
headquarters holds their first entries.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from benchmarks.contenders import percentile, watched
from benchmarks.report import heading, machine, row
from benchmarks.worker import now_ms, reading
from ebt_node.cli.commands.serve import allow_more_open_files
from ebt_node.config.settings import Config
from ebt_node.errors import NetworkError
from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt import receipts as receipt_frames
from ebt_node.netproto.ebt.frames import Run
from ebt_node.netproto.ssb import transport
from ebt_node.netproto.ssb.address import parse_address, parse_caps
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.runtime import Signal
from ebt_node.node.runtime import now_ms as timestamp
from ebt_node.replication.core import Ebt
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.replication.settings import Settings
from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds import indexes
from ebt_node.storage.feeds.readers import Announcement
from ebt_node.storage.formats import classic, encryption, logs
from ebt_node.storage.formats.grants import Grant
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity

LOG = "sensor"
# What docs/fleet.md sets for a relay of a large fleet.
MAX_CONNECTIONS = 2000
CONNECTING_AT_ONCE = 4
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
        for content in (
            box.seal(Grant(log, [hq], [(epoch, 1)]).content(1), [hq, me.id]),
            {"type": indexes.RECEIPT_ASK, "name": LOG, "readers": {hq: True}},
            Announcement(log, epoch.id).content(),
        ):
            head = self._ebt.holdings.head(me.id)
            self._hold(classic.create(me, head.id or None, head.sequence + 1, content, timestamp()))
        self.append()

    def archive(self):
        held = self._bodies.items()
        return b"".join(ndjson.archive_line(feed, body, 1) for feed, all in held for body in all)

    def append(self):
        head, value = self._ebt.holdings.head(self.log), reading(0) | {"at_ms": now_ms()}
        place = head.id or None, head.sequence + 1
        self._hold(logs.create_block(self.me, LOG, *place, [value], timestamp(), self._epoch))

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
        self._stream = connection.open(native.METHOD, native.ARGUMENTS)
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


async def append_for(devices, seconds):
    """Each appends once a second, at its own moment of that second."""
    began = time.monotonic()
    for turn, device in enumerate(devices * seconds):
        await asyncio.sleep(began + turn / len(devices) - time.monotonic())
        device.append()
    return max(time.monotonic() - began, seconds)


async def measure(folder, count, seconds):
    async with AsyncExitStack() as stack:
        hq = await stack.enter_async_context(watched(folder / "hq", members_of="me", logs="*"))
        limits = {"limits": {"max_connections": max(MAX_CONNECTIONS, count + 1)}}
        relay = watched(folder / "relay", members_of=hq.id, logs="*", settings=limits)
        await stack.enter_async_context(relay)
        changed = Signal()
        devices = [Device(hq.id, changed) for _ in range(count)]
        archive = folder / "enrolled.ndjson"
        archive.write_bytes(b"".join(device.archive() for device in devices))
        members = [device.me.id for device in devices]
        enrolled = await hq.call("enrol", relay=relay.id, devices=members, archive=str(archive))
        await hq.call("connect", address=relay.address)
        await hq.call("sync", address=relay.address)
        await hq.call("start_reading", log=LOG)

        empty = await relay.call("cost")
        for start in range(0, count, CONNECTING_AT_ONCE):
            some = devices[start : start + CONNECTING_AT_ONCE]
            for device in some:
                await device.connect(relay.address, enrolled["heads"], stack)
            for device in some:
                assert await changed.within(DRAIN_SECONDS, device.is_settled), "it got no receipt"

        before = [await node.call("cost") for node in (relay, hq)]
        devices_cpu = time.process_time()
        took = await append_for(devices, seconds)
        delays = (await hq.call("delays"))["delays"]
        backlog, devices_cpu = count * seconds - len(delays), time.process_time() - devices_cpu
        after = [await node.call("cost") for node in (relay, hq)]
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
            "append to reader, p50 in ms": percentile(delays, 0.5),
            "append to reader, p99 in ms": percentile(delays, 0.99),
            "relay, % of a core": relay_cpu / took * 100,
            "relay, µs of CPU for an entry and its receipt": relay_cpu / count / seconds * 1e6,
            "relay, ms of CPU for a first connection": (before[0]["cpu_s"] - empty["cpu_s"])
            / count
            * 1000,
            "relay, peak MiB": after[0]["peak_rss_mb"],
            "relay, longest turn in ms of CPU": after[0]["stall_cpu_ms"],
            "headquarters, % of a core": hq_cpu / took * 100,
            "all the devices, % of a core": devices_cpu / took * 100,
        }


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000, metavar="N")
    parser.add_argument("--seconds", type=int, default=60, metavar="S")
    chosen = parser.parse_args(words)
    if min(chosen.devices, chosen.seconds) < 1:
        parser.error("there must be at least one device, and one second")
    allow_more_open_files()  # The relay's process inherits it.
    print(machine())
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
        figures = asyncio.run(measure(Path(folder), chosen.devices, chosen.seconds))
    heading(f"{chosen.devices:,} devices for {chosen.seconds:,} s", "")
    for name, figure in figures.items():
        row(name, figure)


if __name__ == "__main__":
    main()
