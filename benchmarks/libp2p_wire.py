"""CPU time that a signed 256-byte message costs on the libp2p wire, with no router.

Run it as `python -m benchmarks.libp2p_wire`. Both ends are in this process, on loopback.
"""

import asyncio
import time

from nacl.bindings import crypto_sign, crypto_sign_open

from ebt_node.netproto.libp2p.rpc import decode_rpc, encode_rpc
from ebt_node.netproto.libp2p.signing import Signer, Verifier
from ebt_node.netproto.pubsub import Rpc
from tests.support.libp2p_wire import ANN, dialling, listening

COUNT = 2000
ROUNDS = 5
DATA = bytes(256)


def measure(step, work, inputs):
    seconds = []
    for _ in range(ROUNDS):
        began = time.process_time()
        outputs = [work(each) for each in inputs]
        seconds.append(time.process_time() - began)
    report(step, seconds)
    return outputs


def report(step, seconds):
    print(f"{step:<44}{min(seconds) / COUNT * 1e6:7.1f} µs")


async def measure_transport(frames, burst):
    async with listening() as (address, accepted), dialling(address) as connection:
        sending = await connection.open_pubsub()
        reading = await (await accepted.get()).open_pubsub()
        seconds = []
        for _ in range(ROUNDS):
            began, received = time.process_time(), 0
            for at in range(0, COUNT, burst):
                for frame in frames[at : at + burst]:
                    sending.send([frame])
                while received < at + burst:
                    received += len(await reading.receive())
            seconds.append(time.process_time() - began)
        report(f"send and receive, {burst} at a time", seconds)


def main():
    signer, public_key = Signer(ANN, time.time_ns()), bytes(ANN.verify_key)
    secret = bytes(ANN) + public_key
    signed = measure("bare ed25519 sign", lambda data: crypto_sign(data, secret), [DATA] * COUNT)
    messages = measure("sign", lambda data: signer.sign("chat", data), [DATA] * COUNT)
    frames = measure("encode", lambda message: encode_rpc(Rpc(messages=[message])), messages)
    for burst in (100, 1):
        asyncio.run(measure_transport(frames, burst))
    messages = measure("decode", lambda frame: decode_rpc(frame).messages[0], frames)
    measure("verify", Verifier().verify, messages)
    measure("bare ed25519 verify", lambda data: crypto_sign_open(data, public_key), signed)


if __name__ == "__main__":
    main()
