"""A network of the test's own: hosts in namespaces, joined by a bridge that leads nowhere."""

import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.programs import need


class Lan(ExitStack):
    """`lan.host("10.9.0.1")` gives the words that run a command on a new host."""

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        need("ip", package="iproute2")
        self._hosts = 0
        try:
            self._switch = self._namespace()
            _ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
        except subprocess.CalledProcessError as error:
            self.close()
            pytest.skip(f"cannot make a network namespace: {error.stderr}")
        return self

    def host(self, address):
        self._hosts += 1
        name, port = self._namespace(), f"port{self._hosts}"
        _ip("-n", name, "link", "add", "eth0", "type", "veth", "peer", port, "netns", self._switch)
        _ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
        _ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _ip("-n", name, "link", "set", device, "up")
        return ["ip", "netns", "exec", name]

    def _namespace(self):
        name = f"ebt-node-{secrets.token_hex(4)}"
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)
        return name


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)
