"""Faults on the test's own network: nftables drops packets, and wirefilter delays them."""

import subprocess
import tempfile
from pathlib import Path

from tests.support.commands import eventually
from tests.support.namespaces import Lan
from tests.support.programs import need

PORT = 8008
_HEADER_BYTES = 14 + 20 + 32


class FaultyLan(Lan):
    def __enter__(self):
        need("nft", package="nftables")
        self.namespaces = {}
        return super().__enter__()

    def host(self, address):
        prefix = super().host(address)
        self.namespaces[address] = prefix[-1]
        return prefix

    def partition(self, *sides):
        for side in sides:
            self._drop(side, f"ip saddr != {_set(side)}")

    def lose(self, percent):
        self._drop(self.namespaces, f"ip protocol tcp numgen random mod 100 < {percent}")

    def freeze_connections(self):
        """Those that are open carry nothing more, and neither end is told. New ones work."""
        ends = [
            line.split()[2].replace(":", " . ")
            for name in self.namespaces.values()
            for line in _run(name, "ss", "-Htn", "state", "established", f"dport = :{PORT}")
        ]
        matches = (f"ip {end}addr . tcp {end}port {_set(ends)}" for end in "sd")
        self._drop(self.namespaces, *matches)
        return len(ends)

    def dropped(self):
        rules = (_run(name, "nft", "list", "ruleset") for name in self.namespaces.values())
        counted = (line for lines in rules for line in lines if "counter packets" in line)
        return sum(int(line.split("counter packets")[1].split()[0]) for line in counted)

    def heal(self):
        for name in self.namespaces.values():
            _run(name, "nft", "flush", "ruleset")

    def delay(self, address, milliseconds, jitter, bandwidth=0):
        """Both ways on this host's link, from now on. Jitter also reorders packets.

        `bandwidth` is in bytes a second, headers included.
        """
        need("vde_switch", package="vde-switch")
        need("wirefilter", package="vde-wirefilter")
        number = list(self.namespaces).index(address) + 1
        near, far, bridge = f"near{number}", f"far{number}", f"bridge{number}"
        folder = Path(self.enter_context(tempfile.TemporaryDirectory())) / "hub"
        steps = [
            f"link add {bridge} up type bridge",
            *(f"tuntap add {tap} mode tap" for tap in (near, far)),
            f"link set {near} master {bridge} up",
            f"link set {far} master bridge0 up",
            f"link set port{number} master {bridge}",
        ]
        _run(self._switch, "ip", "-batch", "-", input="\n".join(steps))
        self._start("vde_switch", "--hub", "--tap", near, "--sock", folder)
        eventually((folder / "ctl").exists)
        shape = "-d", f"{milliseconds}+{jitter}", "-b", str(bandwidth)
        self._start("wirefilter", "-v", f"{folder}:tap://{far}", *shape)

    def know_neighbours(self):
        """Spare each pair's first packet a round trip of ARP."""
        entries = [
            f"neighbour replace {address} lladdr {_read(name, 'address')} dev eth0"
            for address, name in self.namespaces.items()
        ]
        for name in self.namespaces.values():
            _run(name, "ip", "-batch", "-", input="\n".join(entries))

    def payload_sent(self, address):
        """The bytes that a host has sent, less the headers of Ethernet, IP and TCP."""
        name = self.namespaces[address]
        sent, packets = (int(_read(name, f"statistics/tx_{unit}")) for unit in ("bytes", "packets"))
        return sent - packets * _HEADER_BYTES

    def _drop(self, addresses, *matches):
        rules = "".join(f"{match} counter drop; " for match in matches)
        chain = f"chain in {{ type filter hook input priority 0; {rules}}}"
        for address in addresses:
            _run(
                self.namespaces[address], "nft", "-f", "-", input=f"table ip faults {{\n{chain}\n}}"
            )

    def _start(self, *words):
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        command = ["ip", "netns", "exec", self._switch, *words]
        process = self.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, **quiet))
        self.callback(process.kill)


def _set(items):
    return f"{{ {', '.join(items)} }}"


def _read(namespace, file):
    return _run(namespace, "cat", f"/sys/class/net/eth0/{file}")[0]


def _run(namespace, *words, input=None):
    command = ["ip", "netns", "exec", namespace, *words]
    done = subprocess.run(command, input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()
