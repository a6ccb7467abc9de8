"""Twenty `ebt-node serve` processes join through the first; then it and five more get SIGKILL.

Run it as `python -m benchmarks.swarm`. It prints the swarm table of the measurements. Every node
fetches every feed. A topic's time runs until a message first reaches all its living subscribers.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path

import aiohttp

from tests.support.commands import PATIENCE_SECONDS, Homes

KILLED = 6
POLL_SECONDS = 0.05
RESEND_SECONDS = 2


class Member:
    def __init__(self, served, http):
        self.served, self._http = served, http
        self.heard = set()

    async def get(self, name):
        return await (await self._http.get(f"/api/{name}")).json()

    async def post(self, name, **body):
        await (await self._http.post(f"/api/{name}", json=body)).read()

    async def listen(self, topic):
        try:
            async with self._http.ws_connect(f"/api/events?messages=false&topic={topic}") as socket:
                async for frame in socket:
                    self.heard.add(frame.json()["text"])
        except aiohttp.ClientError:
            pass  # It was killed.


async def feeds_level(group, sequence):
    for member in group:
        await member.post("publish", type="post", text="here")
    level = {(member.served.id, sequence) for member in group}
    for member in group:
        while not level <= (await member.get("clock")).items():
            await asyncio.sleep(POLL_SECONDS)


async def topic_arrives(topic, sender, audience):
    """A message that is sent before the links exist is lost, so another follows it."""
    texts = set()
    for turn in count():
        if turn % round(RESEND_SECONDS / POLL_SECONDS) == 0:
            texts.add(text := f"{topic} {time.monotonic()}")
            await sender.post("broadcast", topic=topic, text=text)
        if texts.intersection(*(member.heard for member in audience)):
            return
        await asyncio.sleep(POLL_SECONDS)


async def timed(work):
    began = time.monotonic()
    await asyncio.wait_for(work, PATIENCE_SECONDS)
    return f"{time.monotonic() - began:.1f}"


async def run(servers, router):
    async with AsyncExitStack() as stack:
        group = []
        for served in servers:
            headers = {"Authorization": f"Bearer {served.token}"}
            http = aiohttp.ClientSession(served.http, headers=headers, raise_for_status=True)
            group.append(Member(served, await stack.enter_async_context(http)))
        three = group[KILLED::5][:3] if router == "episub" else []
        for member in group:
            await member.post("request", feeds=[served.id for served in servers])
            for topic in ("all", "few") if member in three else ("all",):
                stack.callback(asyncio.create_task(member.listen(topic)).cancel)
        for sequence, living in enumerate((group, group[KILLED:]), start=1):
            for member in set(group) - set(living):
                member.served.process.kill()
            work = [feeds_level(living, sequence), topic_arrives("all", living[-1], living)]
            work += [topic_arrives("few", three[0], three)] if three else []
            cells = [*await asyncio.gather(*map(timed, work)), ""][:3]
            links = [(await member.get("status"))["peers"] for member in living]
            print(
                f"| {router} | {len(living)} | {' | '.join(cells)} | {min(links)} to {max(links)} |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20)
    parser.add_argument("--router", action="append", help="gossipsub and episub by default")
    options = parser.parse_args()
    print("| Router | Living | All feeds, s | A topic of all, s | A topic of three, s", end="")
    print(" | Connections |\n" + "|---" * 6 + "|")
    for router in options.router or ("gossipsub", "episub"):
        with tempfile.TemporaryDirectory() as folder, Homes(Path(folder)) as homes:
            first = homes("0").serve("--router", router)
            flags = "--router", router, "--join", first.address
            others = [homes(str(number)).serve(*flags) for number in range(1, options.nodes)]
            asyncio.run(run([first, *others], router))


if __name__ == "__main__":
    main()
