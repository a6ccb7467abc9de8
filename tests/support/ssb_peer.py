"""Drives the JavaScript SSB peer of tests/peers/ssb, for tests and benchmarks."""

import asyncio
import json
import subprocess

from tests.support.npm import peer_folder

MAX_ANSWER_BYTES = 1 << 30
STOP_SECONDS = 20


class SsbPeerError(Exception):
    """The peer answered a command with an error, or has exited."""


class Child:
    """A process that greets with one JSON line, and answers each JSON line with another."""

    def __init__(self, *command):
        self._command = [str(word) for word in command]
        self._turn = asyncio.Lock()
        self._unanswered = 0

    async def __aenter__(self):
        self._process = await asyncio.create_subprocess_exec(
            *self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=MAX_ANSWER_BYTES,
        )
        self.pid = self._process.pid
        try:
            ready = await self._read()
        except BaseException:
            await self._stop(patience=0)
            raise
        vars(self).update(ready)
        return self

    async def __aexit__(self, error_type, *_):
        await self._stop(patience=0 if error_type or self._unanswered else STOP_SECONDS)

    async def call(self, command, /, **fields):
        """Run one of its commands, and return the answer."""
        async with self._turn:
            self._process.stdin.write(json.dumps({"cmd": command, **fields}).encode() + b"\n")
            self._unanswered += 1
            while self._unanswered:  # Skips the answers to calls that were cancelled.
                answer = await self._read()
                self._unanswered -= 1
        if not answer.pop("ok"):
            raise SsbPeerError(f"{command}: {answer['error']}")
        return answer

    async def _read(self):
        line = await self._process.stdout.readline()
        if not line:
            raise SsbPeerError(f"the peer exited with status {await self._process.wait()}")
        return json.loads(line)

    async def _stop(self, patience):
        self._process.stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), patience)
        except TimeoutError:
            pass
        finally:
            if self._process.returncode is None:
                self._process.kill()
            await self._process.wait()


class SsbPeer(Child):
    """`async with SsbPeer(folder, "--friends") as js: await js.call("publish", content=...)`"""

    def __init__(self, folder, *flags):
        script = peer_folder("ssb") / "ssb-peer.js"
        super().__init__("node", "--no-deprecation", script, "--dir", folder, *flags)


class AppPeer(Child):
    """ssb-invite-client and ssb-room-client with ssb-conn, or with "--room" ssb-room."""

    def __init__(self, folder, *flags):
        script = peer_folder("ssb-app") / "app-peer.js"
        super().__init__("node", "--no-deprecation", script, "--dir", folder, *flags)


def make_corpus(path, feeds, messages, seed="corpus"):
    """Write `feeds` signed feeds of `messages` each as NDJSON. One seed gives one file."""
    options = {"--out": path, "--feeds": feeds, "--messages": messages, "--seed": seed}
    arguments = [str(word) for option in options.items() for word in option]
    script = peer_folder("ssb") / "make-corpus.js"
    subprocess.run(["node", script, *arguments], check=True, stdout=subprocess.DEVNULL)
    return path
