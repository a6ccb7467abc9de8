"""EBT alone: names for ids, lists for storage, and lines of JSON over TCP for a transport.

Alice and Carol never meet. Each talks to Bob, who relays their feeds.
"""

import asyncio
import json
from collections import defaultdict
from contextlib import closing

from ebt_node import Replicator


class Peer:
    def __init__(self, name, follows):
        self.feeds = defaultdict(list)
        self.replicator = Replicator(name, read=self.read, append=self.append)
        for feed in follows:
            self.replicator.follow(feed)

    async def read(self, feed, first, count):
        return self.feeds[feed][first - 1 : first - 1 + count]

    async def append(self, feed, first, messages):
        # A real app checks signatures here.
        if not all(isinstance(message, str) for message in messages):
            raise ValueError("a message must be text")
        self.feeds[feed] += messages

    def publish(self, text):
        own = self.feeds[self.replicator.id]
        own.append(text)
        self.replicator.stored(self.replicator.id, len(own))

    async def talk(self, reader, writer, dialled=False):
        async def send(frame):
            writer.write(json.dumps(frame).encode() + b"\n")
            await writer.drain()

        with closing(writer):
            # A real app has the peer prove who it is.
            await send(self.replicator.id)
            peer = json.loads(await reader.readline())
            frames = (json.loads(line) async for line in reader)
            await self.replicator.replicate(peer, frames, send, dialled=dialled)


async def main():
    alice = Peer("alice", follows=["carol"])
    bob = Peer("bob", follows=["alice", "carol"])
    carol = Peer("carol", follows=["alice"])
    alice.publish("Is anyone there?")

    async with await asyncio.start_server(bob.talk, "127.0.0.1", 0) as server:
        talks = []
        for peer in (alice, carol):
            connection = await asyncio.open_connection(*server.sockets[0].getsockname())
            talks.append(asyncio.create_task(peer.talk(*connection, dialled=True)))
            await peer.replicator.caught_up("bob")
        print("carol has", carol.feeds["alice"])

        carol.publish("Yes, by way of Bob.")
        await carol.replicator.caught_up("bob")
        await alice.replicator.caught_up("bob")
        print("alice has", alice.feeds["carol"])
        print(alice.replicator.progress())

        for talk in talks:
            talk.cancel()
        await asyncio.wait(talks)
        while bob.replicator.state()["peers"]:  # Let Bob see them go.
            await asyncio.sleep(0.01)


if __name__ == "__main__":
    asyncio.run(main())
