"""The real `ebt-node` command and a real `serve`, for tests. See the `homes` fixture."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path

from tests.support import fork_server
from tests.support.hosts import start_host

PATIENCE_SECONDS = 120
COMMAND = str(Path(sys.executable).with_name("ebt-node"))


def forked_command():
    """Stands in for `COMMAND`, where a test gives it only arguments and input."""
    return [sys.executable, "-I", "-S", fork_server.__file__, "run", _fork_server()]


@cache
def _fork_server(*modules):
    _, path = start_host(
        lambda path: [sys.executable, "-P", fork_server.__file__, "serve", path, *modules]
    )
    return path


class ForkedServe:
    """As much of `Popen` as the tests use on a running node. `pid` is the node's own."""

    def __init__(self, arguments, stderr):
        # A server of its own, since these modules would slow the fork of every short command.
        path = _fork_server("ebt_node.web.server", "uvloop")
        reading, writing = os.pipe()
        self.stdout, self.returncode = os.fdopen(reading, "rb"), None
        with open(os.devnull) as stdin, open(writing, "wb"):
            streams = stdin.fileno(), writing, stderr.fileno()
            self.pid, self._server = fork_server.start(path, arguments, streams)

    def poll(self, seconds=0):
        if self.returncode is None:
            (ended := select.poll()).register(self._server, select.POLLIN)
            if ended.poll(seconds * 1000):
                self.returncode = fork_server.next_number(self._server)
        return self.returncode

    def wait(self, timeout=PATIENCE_SECONDS):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("serve", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def close(self):
        self.kill()
        self.wait()
        self.stdout.close()
        self._server.close()


class CommandHome:
    """`ann = homes("ann")`, then `ann.json("publish", "hi")` or `ann.serve()`."""

    def __init__(self, path, stack, forks_serve=False):
        self.path = path
        self._stack = stack
        self._forks_serve = forks_serve
        # Words to put before the command, such as those that enter a network namespace.
        self.prefix = []

    @cached_property
    def id(self):
        return self.one("whoami")["id"]

    def run(self, *arguments, input=b"", status=0, **options):
        """The finished process, with its output as text. It must not have crashed."""
        is_plain = not (self.prefix or options) and sum(len(str(a)) for a in arguments) < 50_000
        done = subprocess.run(
            self._command(arguments, forked_command() if is_plain else [COMMAND]),
            input=input.encode() if isinstance(input, str) else input,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
            **options,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    def json(self, *arguments, **options):
        """Each value that the command prints under `--json`."""
        printed = self.run(*arguments, "--json", **options).stdout
        return [json.loads(line) for line in printed.split("\n")[:-1]]

    def one(self, *arguments, **options):
        (value,) = self.json(*arguments, **options)
        return value

    def fails(self, *arguments, status=1, **options):
        """The one line that a failing command prints."""
        lines = self.run(*arguments, status=status, **options).stderr.splitlines()
        (line,) = [line for line in lines if not line.startswith("Made a new identity")]
        return line

    def start(self, *arguments, **options):
        """A process with pipes, which is killed at the end of the test if it still runs."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(self._command(arguments, [COMMAND]), **pipes | options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def serve(self, *flags, **options):
        """A running node, on free ports of loopback."""
        log = self.path.with_name(f"{self.path.name[:50]}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        words = "serve", "--json", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", *flags
        with log.open("wb") as file:
            if self._forks_serve and not (self.prefix or options):
                process = ForkedServe(self._command(words, []), file)
                self._stack.callback(process.close)
            else:
                process = self.start(*words, stderr=file, **options)
        served = Served(self, process, log)
        self._stack.callback(served.stop)
        return served

    def _command(self, arguments, program):
        return [*self.prefix, *program, "--home", str(self.path), *map(str, arguments)]


class Served:
    def __init__(self, home, process, log):
        self.home, self.process, self._log = home, process, log
        first = process.stdout.readline()
        assert first, self.log
        self.ready = json.loads(first)
        self.id, self.address, self.http = (self.ready[key] for key in ("id", "address", "http"))

    @property
    def token(self):
        return (self.home.path / "token").read_text().strip()

    @property
    def log(self):
        return self._log.read_text()

    def stop(self):
        """By SIGTERM, which must end it cleanly."""
        if self.process.poll() is None:
            self.process.terminate()
            assert self.process.wait(PATIENCE_SECONDS) == 0, self.log
        assert "Traceback" not in self.log, self.log


class Homes(ExitStack):
    def __init__(self, folder, forks_serve=False):
        """A fork shares memory with its parent, so a benchmark must not measure one."""
        super().__init__()
        self._folder = folder
        self._forks_serve = forks_serve

    def __call__(self, name):
        return CommandHome(self._folder / name, self, self._forks_serve)


def eventually(ready):
    """Poll for what another process brings about, and return it."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := ready()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found
