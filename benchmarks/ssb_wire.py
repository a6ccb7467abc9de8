"""The CPU that one packet costs on its way through the SSB transport, both ends together.

Run it as `python -m benchmarks.ssb_wire`. Beside it stands the cipher alone on the same bytes.
"""

import argparse
import asyncio
import json
import time

from nacl.bindings import crypto_secretbox_easy, crypto_secretbox_open_easy
from nacl.signing import SigningKey

from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.netproto.ssb.boxstream import MAX_FRAME_BYTES
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.netproto.ssb.transport import dial, listen

BATCH = 200
ROUNDS = 5


async def swallow(stream, args):
    left = args[0]
    while left:
        left -= len(await stream.receive())


async def echo(stream, args):
    while packets := await stream.receive():
        stream.send([packet.body for packet in packets], BodyKind.BINARY)


async def batched(connection, body):
    count = 500 * BATCH
    stream = connection.open("swallow", count)
    for _ in range(count // BATCH):
        stream.send([body] * BATCH, BodyKind.BINARY)
        await stream.drain()
    await stream.wait_ended()
    return count


async def one_at_a_time(connection, body):
    trips = 2000
    stream = connection.open("echo")
    for _ in range(trips):
        stream.send([body], BodyKind.BINARY)
        await stream.receive()
    stream.end()
    return 2 * trips


async def cipher_alone(connection, body):
    frames, frame, nonce, key = 10_000, bytes(MAX_FRAME_BYTES), bytes(24), bytes(32)
    for _ in range(frames):
        crypto_secretbox_open_easy(crypto_secretbox_easy(frame, nonce, key), nonce, key)
    return frames * MAX_FRAME_BYTES / len(body)


async def microseconds(case, connection, body):
    started = time.process_time()
    packets = await case(connection, body)
    return round((time.process_time() - started) / packets * 1e6, 2)


async def main(size):
    key = SigningKey.generate()
    listener = await listen(
        "127.0.0.1",
        0,
        key,
        MAIN_NETWORK,
        admit=lambda _: True,
        on_connection=lambda peer: peer.start({}, {"swallow": swallow, "echo": echo}),
    )
    address = Address("127.0.0.1", listener.port, bytes(key.verify_key))
    connection = await dial(address, SigningKey.generate(), MAIN_NETWORK)
    connection.start({}, {})
    for case in (batched, one_at_a_time, cipher_alone):
        costs = [await microseconds(case, connection, bytes(size)) for _ in range(ROUNDS)]
        print(json.dumps({"case": case.__name__, "cpu_us": sorted(costs)[ROUNDS // 2]}))
    await listener.close()
    await connection.wait_closed()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=600, help="bytes in a packet's body")
    asyncio.run(main(parser.parse_args().size))
