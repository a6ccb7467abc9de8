"""Verifies ed25519 signatures, many at a time. Run as a program, it does so for its parent.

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
from typing import IO

from nacl.bindings import crypto_sign_open
from nacl.exceptions import BadSignatureError

# The rest of a node's work keeps no more than this many busy.
MAX_THREADS = 4
# A process pays for its start after about this many signatures, and for a trip at this many.
SIGNATURES_BEFORE_A_PROCESS = 1000
SMALLEST_BATCH = 8

# A key of 32 bytes, a signature of 64, and the data. The caller ensures the sizes.
Claim = tuple[bytes, bytes, bytes]

_this_thread = threading.local()


def verifies(public_key: bytes, signature: bytes, data: bytes) -> bool:
    try:
        crypto_sign_open(signature + data, public_key)
    except BadSignatureError:
        return False
    return True


def verify_all(claims: Sequence[Claim]) -> bytes:
    """One byte for each claim: 1 if it verifies, and otherwise 0."""
    helper: _Helper | None = getattr(_this_thread, "helper", None)
    verdicts = helper.ask(claims) if helper and len(claims) >= SMALLEST_BATCH else None
    return verdicts or bytes([verifies(*claim) for claim in claims])


class Verifiers(ThreadPoolExecutor):
    """Threads for checking, one a core. Their processes end with the pool, or with this process."""

    def __init__(self) -> None:
        self.threads = min(os.cpu_count() or 1, MAX_THREADS)
        self._helpers: list[_Helper] = []
        super().__init__(self.threads, "ebt-node-verify", self._equip_thread)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait=True, cancel_futures=cancel_futures)
        for helper in self._helpers:
            helper.stop()

    def _equip_thread(self) -> None:
        # In an embedded or frozen Python, sys.executable is the app itself.
        if self.threads > 1 and os.path.basename(sys.executable or "").startswith("python"):
            _this_thread.helper = _Helper()
            self._helpers.append(_this_thread.helper)


class _Helper:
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
        [sys.executable, "-P", "-S", __file__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    while size := int.from_bytes(requests.read(4)):
        answers.write(verify_all(marshal.loads(requests.read(size))))
        answers.flush()


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
