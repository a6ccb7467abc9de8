"""Drives kubo, which is go-libp2p with its gossipsub, where it can reach nothing but loopback."""

import asyncio
import base64
import ctypes
import json
import os
import shutil
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from pathlib import Path

import aiohttp
import pytest
from filelock import FileLock

from tests.support.nodes import PATIENCE_SECONDS, eventually
from tests.support.programs import lacking, need

VERSION = "0.40.1"
INSTALLS = Path(__file__).resolve().parents[2] / ".venv" / "kubo"
CLONE_NEWNET = 0x40000000
# The namespace is the test's own, so these ports are free.
API_PORT, SWARM_PORT = 5001, 4001
CONFIG = {
    "Addresses": {
        "API": f"/ip4/127.0.0.1/tcp/{API_PORT}",
        "Swarm": [f"/ip4/127.0.0.1/tcp/{SWARM_PORT}"],
    },
    "AutoConf": {"Enabled": False},
    "AutoNAT": {"ServiceMode": "disabled"},
    "AutoTLS": {"Enabled": False},
    "Bootstrap": [],
    "DNS": {"Resolvers": {}},
    "Discovery": {"MDNS": {"Enabled": False}},
    "Ipns": {"DelegatedPublishers": []},
    "Plugins": {"Plugins": {"telemetry": {"Disabled": True}}},
    "Provide": {"Enabled": False},
    "Pubsub": {"Enabled": True, "Router": "gossipsub"},
    "Routing": {"Type": "none", "DelegatedRouters": []},
    "Swarm": {
        "DisableNatPortMap": True,
        "EnableHolePunching": False,
        "RelayClient": {"Enabled": False},
        "RelayService": {"Enabled": False},
    },
    "Version": {"SwarmCheckEnabled": False},
}


@cache
def kubo_program():
    """The `ipfs` on the path, or else conda-forge's, which is installed on first use."""
    if found := shutil.which("ipfs"):
        return found
    folder = INSTALLS / VERSION
    with FileLock(INSTALLS / "lock"):
        if not (folder / "installed").exists():
            micromamba = need("ipfs", "micromamba", package="kubo, or micromamba to install it")
            shutil.rmtree(folder, ignore_errors=True)
            command = [micromamba, "create", "--yes", "--quiet", "--prefix", folder]
            command += ["--override-channels", "--channel", "conda-forge", f"kubo={VERSION}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                lacking(f"this test needs kubo, which micromamba could not install: {done.stderr}")
            (folder / "installed").touch()
    return str(folder / "bin" / "ipfs")


@contextmanager
def loopback_alone():
    """Meanwhile this thread, and whatever it starts, is in a new network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    need("ip", package="iproute2")
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            if libc.setns(outside.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")


class Kubo:
    """`await kubo.call("swarm/peers")` gives each value of an answer of kubo's HTTP API."""

    def __init__(self, session, peer_id):
        self.id = peer_id
        self.address = f"/ip4/127.0.0.1/tcp/{SWARM_PORT}/p2p/{peer_id}"
        self._session = session

    async def call(self, command, data=None, **query):
        async with self._session.post(f"/api/v0/{command}", params=query, data=data) as answer:
            text = await answer.text()
        assert answer.ok, text
        return [json.loads(line) for line in text.splitlines()]

    async def publish(self, topic, data):
        form = aiohttp.FormData()
        form.add_field("file", data, filename="data")
        await self.call("pubsub/pub", form, arg=_multibase(topic))

    async def subscribers(self, topic):
        (answer,) = await self.call("pubsub/peers", arg=_multibase(topic))
        return set(answer["Strings"] or ())

    @asynccontextmanager
    async def subscribe(self, topic):
        """Gives a function that waits for the author and the data of the next message."""

        async def hear():
            async with asyncio.timeout(PATIENCE_SECONDS):
                message = json.loads(await answer.content.readline())
            return message["from"], base64.urlsafe_b64decode(message["data"][1:] + "==")

        query = {"arg": _multibase(topic)}
        async with self._session.post("/api/v0/pubsub/sub", params=query) as answer:
            assert answer.ok, await answer.text()
            yield hear


@asynccontextmanager
async def running_kubo(program, folder, key="ed25519"):
    devices = [name for _, name in socket.if_nameindex()]
    assert devices == ["lo"], f"kubo may run only with loopback alone, and here are {devices}"
    environment = {"IPFS_PATH": str(folder), "HOME": str(folder), "IPFS_TELEMETRY": "off"}
    words = "init", "--empty-repo", "--profile=test,autoconf-off", f"--algorithm={key}"
    subprocess.run([program, *words], env=environment, check=True, stdout=subprocess.DEVNULL)
    config = json.loads((folder / "config").read_text()) | CONFIG
    (folder / "config").write_text(json.dumps(config))
    with subprocess.Popen([program, "daemon"], env=environment) as daemon:
        try:
            url = f"http://127.0.0.1:{API_PORT}"
            async with aiohttp.ClientSession(url, read_bufsize=4 << 20) as session:
                kubo = Kubo(session, config["Identity"]["PeerID"])

                async def answers():
                    assert daemon.poll() is None, "kubo has stopped"
                    with suppress(aiohttp.ClientConnectorError):
                        return await kubo.call("id")

                await eventually(answers)
                yield kubo
        finally:
            daemon.kill()


def _multibase(text):
    return "u" + base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
