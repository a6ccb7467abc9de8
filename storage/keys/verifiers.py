"""Verifies many signatures at a time, on every core.

libsodium releases the GIL for each signature, and threads then spend a third of their time taking
it back. So a busy thread of a `Verifiers` pool hands whole batches to a small process of its own.
"""

import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ebt_node.storage.keys import signatures
from ebt_node.storage.keys.signatures import Claim

# The rest of a node cannot feed more threads than this.
MAX_THREADS = 4
# Starting a process is worth its cost only after about this many signatures.
SIGNATURES_BEFORE_A_PROCESS = 1000
# A smaller batch is verified sooner in the thread than by a round trip to the process.
SMALLEST_BATCH = 8

_this_thread = threading.local()


def verify_all(claims: Sequence[Claim]) -> bytes:
    """As `signatures.verdicts_on`, by this thread's process if it has one."""
    verifier: _VerifierProcess | None = getattr(_this_thread, "verifier", None)
    verdicts = verifier.ask(claims) if verifier and len(claims) >= SMALLEST_BATCH else None
    return verdicts or signatures.verdicts_on(claims)


class Verifiers(ThreadPoolExecutor):
    """Threads for checking, one a core. Their processes end with the pool, or with this process."""

    def __init__(self) -> None:
        self.threads = min(os.cpu_count() or 1, MAX_THREADS)
        self._verifiers: list[_VerifierProcess] = []
        super().__init__(self.threads, "ebt-node-verify", self._start_thread)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=True, cancel_futures=cancel_futures)
        for verifier in self._verifiers:
            verifier.stop()

    def _start_thread(self) -> None:
        # In an embedded or frozen Python, sys.executable is the app itself.
        if self.threads > 1 and os.path.basename(sys.executable or "").startswith("python"):
            _this_thread.verifier = _VerifierProcess()
            self._verifiers.append(_this_thread.verifier)


class _VerifierProcess:
    """One thread's child process, started once that thread has had enough work to pay for it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._seen = 0
        self._stopped = False

    def ask(self, claims: Sequence[Claim]) -> bytes | None:
        """None if the caller must verify them itself: it is too early, or the process failed."""
        self._seen += len(claims)
        if self._stopped or self._seen < SIGNATURES_BEFORE_A_PROCESS:
            return None
        with suppress(OSError):
            self._process = process = self._process or _start()
            assert process.stdin and process.stdout
            request = marshal.dumps(list(claims))
            process.stdin.write(len(request).to_bytes(4) + request)
            process.stdin.flush()
            verdicts = process.stdout.read(len(claims))
            if verdicts.count(0) + verdicts.count(1) == len(claims):
                return verdicts
        self.stop()
        return None

    def stop(self) -> None:
        self._stopped = True
        if self._process is not None:
            with suppress(OSError), self._process:
                self._process.kill()


def _start() -> subprocess.Popen[bytes]:
    # Not multiprocessing, which would run the app's main module again. With -S nothing but this
    # program can write to its output, and its own process group keeps Ctrl-C from it.
    return subprocess.Popen(
        [sys.executable, "-P", "-S", signatures.__file__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )
