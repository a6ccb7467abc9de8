"""Messages in the forms that ssb-db gives. One that is not decrypted keeps its stored bytes."""

from dataclasses import dataclass
from typing import Any

from ebt_node.netproto.ssb.muxrpc import BodyKind
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds.stamps import Stamped
from ebt_node.storage.formats import classic, grants
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity


@dataclass(frozen=True, slots=True)
class Shape:
    """What a caller wants of each message: its key, its value, or both and its time."""

    keys: bool = True
    values: bool = True
    # Whose private messages to decrypt, if anyone's.
    reader: Identity | None = None

    @property
    def kind(self) -> BodyKind:
        return BodyKind.TEXT if self.keys and not self.values else BodyKind.JSON

    def body(self, message: Stamped) -> bytes:
        signed = message.stored.body
        if not self.keys:
            return self._value(signed)
        key = classic.decode_message(signed, 0).id.encode()
        if not self.values:
            return key
        stamp = canonical.compact(message.stamp)
        return b'{"key":"%b","value":%b,"timestamp":%b}' % (key, self._value(signed), stamp)

    def _value(self, signed: bytes) -> bytes:
        if self.reader is None or box.BOXED_END not in signed:
            return signed
        value = canonical.loads(signed)
        boxed = value["content"]
        if (opened := _open(self.reader, boxed)) is None:
            return signed
        content, key = opened
        marks = {"private": True, "unbox": key}
        meta = {"original": {"content": boxed}, **marks}
        return canonical.compact(
            value | {"content": content, "meta": meta, "cyphertext": boxed, **marks}
        )


def type_of(signed: bytes, reader: Identity) -> object:
    """As in ssb-db, a private message that we can read has the type of what it hides."""
    content = canonical.loads(signed)["content"]
    if (opened := _open(reader, content)) is not None:
        content = opened[0]
    return content.get("type") if isinstance(content, dict) else None


def _open(reader: Identity, content: Any) -> tuple[Any, str] | None:
    """A grant stays closed, since a script might pass on the keys in it."""
    opened = box.unseal_with_key(reader, content)
    if opened is None or not opened[0] or grants.is_about_keys(opened[0]):
        return None
    return opened[0], ids.to_base64(opened[1])
