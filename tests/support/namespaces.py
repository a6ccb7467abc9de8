"""A network of the test's own: hosts in namespaces, joined by a bridge that leads nowhere."""

import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.programs import need

_MASQUERADE = """table ip router {
    chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }
    chain in { type filter hook forward priority 0; iifname eth0 ct state new drop; }
}"""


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

    def host_behind_nat(self, address):
        """Its router has `address`, and passes in only what answers. The host is 192.168.1.2."""
        need("nft", package="nftables")
        on_router, name = self.host(address), self._namespace()
        router = on_router[-1]
        _ip("-n", name, "link", "add", "eth0", "type", "veth", "peer", "lan0", "netns", router)
        for place, device, own in ((router, "lan0", "192.168.1.1"), (name, "eth0", "192.168.1.2")):
            _ip("-n", place, "address", "add", f"{own}/24", "dev", device)
            _ip("-n", place, "link", "set", device, "up")
        _ip("-n", name, "link", "set", "lo", "up")
        _ip("-n", name, "route", "add", "default", "via", "192.168.1.1")
        _ip(*on_router[1:], "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        _ip(*on_router[1:], "nft", _MASQUERADE)
        return ["ip", "netns", "exec", name]

    def _namespace(self):
        name = f"ebt-node-{secrets.token_hex(4)}"
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)
        return name


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)
