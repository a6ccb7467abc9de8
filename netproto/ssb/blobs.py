"""Blob ids, and what the `blobs.*` methods carry."""

import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ebt_node import pasted
from ebt_node.errors import InvalidInputError, RemoteError

HAS, SIZE, GET, GET_SLICE = "blobs.has", "blobs.size", "blobs.get", "blobs.getSlice"
WANTS = "blobs.createWants"
# Between ebt-nodes: "fetch from me what you want, then tell me how that went".
SETTLE = "ebtNode.settleBlobs"
# Between ebt-nodes, a second argument of `blobs.has`.
NOT_TO_PASS_ON = {"relay": False}
IDS_A_PACKET = 1_000
# JavaScript peers take only blobs that are smaller than 5 MiB.
MAX_COMMON_BYTES = (5 << 20) - 1
# How JavaScript peers, and we, refuse a blob that is larger than the caller's `max`.
WRONG_LENGTH = "incorrect file length"
# A want starts at -1, and each peer that passes it on takes one off, down to this.
FARTHEST_WANT = -3

_ID = re.compile(r"&([A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=)\.sha256")
# The id of an attachment that is not one plain blob: that of its first piece, and a tag.
_ATTACHMENT_ID = re.compile(r"(.{52})\?file=[0-9a-f]{32}")
_URI = re.compile(r"ssb:(?://)?blob[/:](?:classic|sha256)[/:](.{43,132})")


@dataclass(frozen=True, slots=True)
class BlobRequest:
    """The arguments of a call that asks for a blob, or a part of one."""

    digest: bytes
    # The caller wants it only if it has this size, or at most that one.
    size: int | None
    max: int | None
    start: int
    # Not included. None is the blob's end.
    end: int | None


def blob_id(digest: bytes) -> str:
    return f"&{b64encode(digest).decode()}.sha256"


def digest_of(value: object) -> bytes | None:
    """The hash in a canonical blob id, or None if `value` is anything else."""
    match = _ID.fullmatch(value) if isinstance(value, str) else None
    return b64decode(match[1]) if match else None


def parse_blob_id(text: object) -> bytes:
    """The hash in a blob id or `ssb:blob/classic/` URI, as a person pasted it."""
    if isinstance(text, str):
        text = pasted.unwrap(text)
        if "?unbox=" in text:
            raise InvalidInputError(
                "that blob is encrypted, and this node cannot decrypt it;"
                " give the id without ?unbox=… to get it as it is"
            )
        if match := _URI.fullmatch(text):
            text = f"&{pasted.base64_in_uri(match[1])}.sha256"
    digest = digest_of(text)
    if digest is None:
        raise InvalidInputError(
            "that is not a blob id; write &, 44 base64 characters, then .sha256, all in quotes"
        )
    return digest


def parse_attachment_id(text: object) -> tuple[bytes, str] | None:
    """The hash of the first piece, and the id without what was pasted around it, if it is one."""
    match = _ATTACHMENT_ID.fullmatch(pasted.unwrap(text)) if isinstance(text, str) else None
    return (digest, match[0]) if match and (digest := digest_of(match[1])) else None


def decode_id(value: object) -> bytes:
    """An argument that is an id, or an object with one under any of its customary names."""
    if isinstance(value, dict):
        value = value.get("id") or value.get("key") or value.get("hash")
    digest = digest_of(value)
    if digest is None:
        raise RemoteError("expected a blob id")
    return digest


def decode_request(arguments: list[Any], *, sliced: bool) -> BlobRequest:
    first = arguments[0] if arguments else None
    digest, options = decode_id(first), first if isinstance(first, dict) else {}
    size, largest = _count(options, "size"), _count(options, "max")
    if not sliced:
        return BlobRequest(digest, size, largest, 0, None)
    return BlobRequest(digest, size, largest, _count(options, "start") or 0, _count(options, "end"))


def encode_wants(items: Mapping[bytes, int]) -> dict[str, int]:
    return {blob_id(digest): number for digest, number in items.items()}


def decode_wants(value: object) -> dict[bytes, int]:
    """Below 0 is a want, and above it the size of a blob held. Anything else is left out."""
    items = value.items() if isinstance(value, dict) else ()
    numbers = ((digest_of(key), number) for key, number in items if type(number) is int and number)
    return {digest: number for digest, number in numbers if digest is not None}


def _count(options: dict[str, Any], name: str) -> int | None:
    value = options.get(name)
    if value is not None and (type(value) is not int or value < 0):
        raise RemoteError(f"the option {name} must be a whole number from 0")
    return value
