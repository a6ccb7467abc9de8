"""Lets one node gossip both with peers that use the spec's message ids and with js-libp2p's.

For an author whose peer id holds its key, the two differ only by a prefix. The router sees the
spec's, and each peer hears the kind that it has been heard to use.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ebt_node.netproto.libp2p.keys import MAX_INLINE_KEY_BYTES
from ebt_node.netproto.libp2p.signing import SEQNO_BYTES
from ebt_node.netproto.pubsub import Control, IDontWant, IHave, IWant

# How many messages go out whole, not announced, while a peer's kind of id is unknown.
MAX_UNANNOUNCED = 16
_JS_AGENTS = ("js-libp2p", "helia")


class Dialect:
    """Learns which kind of id one peer uses, since js-libp2p penalises an IHAVE of the other."""

    def __init__(self) -> None:
        # None until the peer has named a message.
        self.is_js: bool | None = None
        self._might_be_js = False
        self._unannounced: set[bytes] = set()
        # js-libp2p and ebt-node read frames of 4 MiB.
        self.reads_large_frames = False

    def identified(self, agent: str) -> None:
        self._might_be_js = any(name in agent for name in _JS_AGENTS)
        self.reads_large_frames = self._might_be_js or agent == "ebt-node"

    @property
    def is_plain(self) -> bool:
        """Whether the router's frames can go out as they are."""
        return self.is_js is False or (self.is_js is None and not self._might_be_js)

    def heard(self, control: Control) -> Control:
        """A frame from the peer, in the spec's ids. An IWANT only echoes ours, so shows nothing."""
        notes: list[IHave | IDontWant] = [*control.ihave, *control.idontwant]
        for note in notes:
            if note.ids and (_is_js(note.ids[0]) or _is_inline(note.ids[0])):
                self.is_js = _is_js(note.ids[0])
        return _translated(control, _from_js) if self.is_js else control

    def said(self, control: Control) -> tuple[Control, list[bytes]]:
        """What the peer is to hear, and the ids of the messages that it is to be sent instead.

        Once it holds a message, it will gossip about it, and so end the doubt.
        """
        if self.is_js:
            return _translated(control, _to_js), []
        ids = [id for note in control.ihave for id in note.ids if id not in self._unannounced]
        whole = ids[: MAX_UNANNOUNCED - len(self._unannounced)]
        self._unannounced.update(whole)
        return replace(control, ihave=()), whole


def _translated(control: Control, ids: Callable[[Sequence[bytes]], list[bytes]]) -> Control:
    return replace(
        control,
        ihave=[IHave(note.topic, ids(note.ids)) for note in control.ihave],
        iwant=[IWant(ids(note.ids)) for note in control.iwant],
        idontwant=[IDontWant(ids(note.ids)) for note in control.idontwant],
    )


def _from_js(ids: Sequence[bytes]) -> list[bytes]:
    return [bytes((0, len(id) - SEQNO_BYTES)) + id if _is_js(id) else id for id in ids]


def _to_js(ids: Sequence[bytes]) -> list[bytes]:
    """A hashed author's id is left out: js-libp2p's holds the whole key, which ours lacks."""
    return [id[2:] for id in ids if _is_inline(id)]


def _is_js(id: bytes) -> bool:
    return id.startswith(b"\x08") and 0 < len(id) - SEQNO_BYTES <= MAX_INLINE_KEY_BYTES


def _is_inline(id: bytes) -> bool:
    return id.startswith(b"\0") and _is_js(id[2:])
