"""Why a held feed must not be signed, in words for its owner."""

from ebt_node.storage.feeds.publish_locks import HoldReason
from ebt_node.storage.keys import ids

MAX_PEERS_NAMED = 8

_REFUSALS = {
    HoldReason.BEHIND: (
        "{what} may be longer elsewhere, and signing now could fork it; sync with a peer that"
        " holds it first, or use --force if you are sure that nothing is missing"
    ),
    HoldReason.ELSEWHERE: (
        "another device has been signing {what} with this key; stop that device and sync,"
        " then use --force once to go on here"
    ),
    HoldReason.FORKED: (
        "{what} has forked: this key has signed another history too; see `ebt-node forks`,"
        " stop the other device, then use --force once to go on with the branch held here"
    ),
}
_SHORT = (
    "{what} reaches sequence {known} elsewhere and {head} here, and signing now would fork it;"
    " sync with a peer that holds the rest, or use --force if you are sure that none does"
)
_UNHEARD = (
    "{what} may be longer at {peers}, and signing now could fork it; sync with a peer that holds"
    " it and with each one named here, or use --force if you are sure that nothing is missing"
)


def refusal(feed: str, kind: HoldReason, head: int, known: int, unheard: list[str]) -> str:
    """`known` is how long the feed is said to be elsewhere. `unheard` are the witnesses awaited."""
    name, text = ids.split_key(feed)[1], _REFUSALS[kind]
    if kind is HoldReason.BEHIND:
        text = _SHORT if known > head else _UNHEARD if unheard else text
    what = "your feed" if name is None else f"your log {name!r}"
    return text.format(what=what, known=known, head=head, peers=_listed(unheard))


def _listed(peers: list[str]) -> str:
    more = len(peers) - MAX_PEERS_NAMED
    return ", ".join(peers[:MAX_PEERS_NAMED]) + (f" and {more:,} more" if more > 0 else "")
