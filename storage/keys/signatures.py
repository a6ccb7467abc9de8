"""Verifies ed25519 signatures. Run as a program, it does so in batches for its parent.

It imports little, since a node runs one such program for each core.
"""

import marshal
import sys
from collections.abc import Iterable
from typing import IO

from nacl.bindings import crypto_sign_open
from nacl.exceptions import BadSignatureError

# A key of 32 bytes, a signature of 64, and the data. The caller ensures the sizes.
Claim = tuple[bytes, bytes, bytes]


def verifies(public_key: bytes, signature: bytes, data: bytes) -> bool:
    try:
        crypto_sign_open(signature + data, public_key)
    except BadSignatureError:
        return False
    return True


def verdicts_on(claims: Iterable[Claim]) -> bytes:
    """One byte for each claim: 1 if it verifies, and otherwise 0."""
    return bytes([verifies(*claim) for claim in claims])


def _serve(requests: IO[bytes], answers: IO[bytes]) -> None:
    while size := int.from_bytes(requests.read(4)):
        answers.write(verdicts_on(marshal.loads(requests.read(size))))
        answers.flush()


if __name__ == "__main__":
    _serve(sys.stdin.buffer, sys.stdout.buffer)
