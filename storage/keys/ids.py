"""The text forms of feed ids, message ids and feed keys.

A feed's key is `AUTHOR[:FORMAT][/NAME]`. With neither part it is the author's main feed, and with
only a name it is a named log. Every key starts with its author, so that blocks are enforced and
own feeds are known even in a format that this process lacks.
"""

import re
import reprlib
from binascii import a2b_base64, b2a_base64
from typing import NamedTuple, TypeGuard

from ebt_node import pasted
from ebt_node.errors import InvalidInputError

MAX_LOG_NAME_BYTES = 128

# The last digit of 32 bytes has two spare bits. They must be zero, or one key would have four ids.
_BASE64_32 = r"[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]="
FEED_ID_PATTERN = rf"@{_BASE64_32}\.ed25519"
_FEED_ID = re.compile(FEED_ID_PATTERN)
_FEED_ID_LENGTH = 53
_FEED_KEY = re.compile(rf"({FEED_ID_PATTERN})(?::([a-z][a-z0-9-]{{0,29}}))?(?:/(.+))?")
_MESSAGE_ID = re.compile(rf"%{_BASE64_32}\.sha256")
_FEED_URI = re.compile(r"ssb:(?://)?feed[/:](?:classic|ed25519)[/:](.{43,132})")
_MESSAGE_URI = re.compile(r"ssb:(?://)?message[/:](?:classic|sha256)[/:](.{43,132})")
# The type and the format in any SSB URI, and the sigil and the format of any id.
_ANY_URI = re.compile(r"ssb:(?://)?([a-z]{1,20})[/:]([\w-]{1,30})[/:].*", re.ASCII)
_ANY_ID = re.compile(r"([@%&])[A-Za-z0-9+/]+={0,2}\.([\w-]{1,30})", re.ASCII)
_SIGILS = {"@": "feed", "%": "message", "&": "blob"}
_OTHER_SUFFIXES = re.compile(r"cloaked|.+-v[0-9]+")
# A link to something private carries the key that decrypts it, which is no part of the id.
_QUERY = re.compile(r"\?.*")
_NOT_IN_NAMES = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

_short = reprlib.Repr()
_short.maxstring = 80


class FeedKey(NamedTuple):
    """The parts of a feed's key."""

    author: str
    # None in the two built-in formats.
    format: str | None
    name: str | None


def to_base64(data: bytes) -> str:
    return b2a_base64(data, newline=False).decode()


def feed_id(public_key: bytes) -> str:
    return f"@{to_base64(public_key)}.ed25519"


def public_key(feed_id: str) -> bytes:
    if not is_feed_id(feed_id):
        raise _not_a_feed_id(feed_id)
    return a2b_base64(feed_id[1:45])


def is_feed_id(value: object) -> TypeGuard[str]:
    """Whether `value` is a feed id in its one canonical form."""
    return isinstance(value, str) and _FEED_ID.fullmatch(value) is not None


def parse_feed_id(text: str) -> str:
    """The canonical form of a feed id or `ssb:feed/classic/` URI, as a person pasted it."""
    candidate = _tidy(text, _FEED_URI, "@{}.ed25519")
    if not is_feed_id(candidate):
        raise _not_a_feed_id(candidate)
    return candidate


def message_id(hash: bytes) -> str:
    return f"%{to_base64(hash)}.sha256"


def message_hash(value: object) -> bytes | None:
    """The hash in a canonical message id, or None if `value` is anything else."""
    if isinstance(value, str) and _MESSAGE_ID.fullmatch(value):
        return a2b_base64(value[1:45])
    return None


def parse_message_id(text: str) -> bytes:
    """The hash in a message id or `ssb:message/classic/` URI, as a person pasted it."""
    candidate = _tidy(text, _MESSAGE_URI, "%{}.sha256")
    digest = message_hash(candidate)
    if digest is None:
        raise _of_another_kind(candidate, "message") or InvalidInputError(
            f"{_short.repr(candidate)} is not a message id;"
            " write %, 44 base64 characters, then .sha256"
        )
    return digest


def log_key(author: str, name: str) -> str:
    """The key under which the log `name` of `author` is stored and replicated."""
    if not is_feed_id(author):
        raise _not_a_feed_id(author)
    if fault := _name_fault(name):
        raise InvalidInputError(f"the log name {_short.repr(name)} {fault}; choose another")
    return f"{author}/{name}"


def parse_key(value: object) -> FeedKey | None:
    """None unless `value` is the canonical key of a feed, in a format that may be unknown."""
    found = _match_key(value)
    return FeedKey(*found.groups()) if found else None


def parse_tagged_key(value: object) -> FeedKey | None:
    """As `parse_key`, but None for the key of a built-in format too."""
    is_tagged = isinstance(value, str) and value.startswith(":", _FEED_ID_LENGTH)
    return parse_key(value) if is_tagged else None


def is_feed_key(value: object) -> TypeGuard[str]:
    return _match_key(value) is not None


def author_of(key: str) -> str:
    """For a key that is known to be sound, as in the three functions below."""
    return key[:_FEED_ID_LENGTH]


def split_key(key: str) -> tuple[str, str | None]:
    """The author, and what tells the feed from its others: a log's name, or None if it is main."""
    return key[:_FEED_ID_LENGTH], key[_FEED_ID_LENGTH:].removeprefix("/") or None


def is_main_feed(key: str) -> bool:
    """A main feed speaks for its author: it alone is indexed, and it is always held whole."""
    return key == key[:_FEED_ID_LENGTH]


def is_log(key: str) -> bool:
    """Whether it is a named log, which its author announces and `logs` patterns choose."""
    return key.startswith("/", _FEED_ID_LENGTH)


def key_range(author: str) -> tuple[str, str]:
    """The keys of an author's feeds, in every format, sort between these, and no others do."""
    return author, author + ";"  # Only "/" or ":" can follow the author, and both sort before it.


def _match_key(value: object) -> re.Match[str] | None:
    found = _FEED_KEY.fullmatch(value) if isinstance(value, str) else None
    return None if found is None or (found[3] and _name_fault(found[3])) else found


def _name_fault(name: object) -> str | None:
    if not isinstance(name, str):
        return "is not text"
    if not name:
        return "is empty"
    if _NOT_IN_NAMES.search(name):
        return "holds a control character or a lone surrogate"
    if len(name.encode()) > MAX_LOG_NAME_BYTES:
        return f"is longer than {MAX_LOG_NAME_BYTES} bytes"
    return None


def _tidy(text: object, uri: re.Pattern[str], template: str) -> object:
    if not isinstance(text, str):
        return text
    text = _QUERY.sub("", pasted.unwrap(text))
    if match := uri.fullmatch(text):
        return template.format(pasted.base64_in_uri(match[1]))
    return text


def _of_another_kind(value: object, wanted: str) -> InvalidInputError | None:
    """The error for an invite or a sound id, which no rewriting would turn into a `wanted`."""
    if not isinstance(value, str):
        return None
    if pasted.is_invite(value):
        return InvalidInputError(pasted.IS_AN_INVITE)
    if found := _ANY_URI.fullmatch(value):
        kind, is_classic = found[1], found[2] in ("classic", "ed25519", "sha256")
    elif found := _ANY_ID.fullmatch(value):
        kind, is_classic = _SIGILS[found[1]], not _OTHER_SUFFIXES.fullmatch(found[2])
    else:
        return None
    if kind != wanted:
        cause = f"is not a {wanted} id: its type is {kind}; give the id of a {wanted}"
    elif not is_classic:
        cause = f"has the format {found[2]}, which is not supported; give a classic {wanted}"
    else:
        return None
    return InvalidInputError(f"{_short.repr(value)} {cause}")


def _not_a_feed_id(value: object) -> InvalidInputError:
    if error := _of_another_kind(value, "feed"):
        return error
    if not isinstance(value, str):
        cause = "it is not text"
    elif not value.startswith("@"):
        cause = "it does not start with @"
    elif not value.endswith(".ed25519"):
        cause = "it does not end with .ed25519"
    else:
        cause = "its key is not 32 bytes in canonical base64"
    return InvalidInputError(
        f"{_short.repr(value)} is not a feed id: {cause}; write @KEY=.ed25519, copied whole"
    )
