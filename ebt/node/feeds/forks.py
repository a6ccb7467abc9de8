"""The forks that a node knows of, and their proofs in a form that anyone can check."""

from dataclasses import dataclass
from typing import Any, Self

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Dropped, Forked, Stored
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import forks
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids


@dataclass(frozen=True, slots=True)
class Fork:
    """Proof that an author has signed two histories of one feed."""

    # A feed's id, or FEED/NAME for a log.
    feed: str
    # The two histories differ here. If `exact`, they agree on everything before it.
    sequence: int
    exact: bool
    # A signed record of each history; the first was held here. See docs/guides/safety.md.
    proof: list[dict[str, Any]]

    @classmethod
    def check(cls, form: object) -> Self:
        """Verify a line of `ebt-node forks --json`, with no other data, or raise."""
        if isinstance(form, Fork):
            form = {"feed": form.feed, "sequence": form.sequence, "proof": form.proof}
        match form:
            case {"feed": feed, "proof": [one, other], **rest} if ids.is_feed_key(feed):
                proof = forks.prove(feed, _bodies(feed, one), _bodies(feed, other))
            case _:
                raise InvalidInputError("that is no fork proof; give what `forks --json` prints")
        if rest.get("sequence", proof.sequence) != proof.sequence:
            raise InvalidMessageError(
                f"the proof shows a fork at sequence {proof.sequence}, not at the one stated"
            )
        return cls(**_fields(proof))


class KnownForks:
    """Keeps where each forked feed is known to differ, and reports each new fork."""

    def __init__(self, store: Store, emit: Emit, sequences: dict[str, int]) -> None:
        self._store = store
        self._emit = emit
        self.sequences = sequences

    async def proofs(self) -> list[Fork]:
        return [Fork(**_fields(proof)) for proof in await self._store.read(forks.proofs)]

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if (fork := run.fork) is not None:
                known = self.sequences.get(fork.feed)
                self.sequences[fork.feed] = min(fork.sequence, known or fork.sequence)
                if known is None:
                    self._emit(Forked(fork.feed))

    def on_dropped(self, event: Dropped) -> None:
        for truncated in event.feeds if event.forgotten else ():
            self.sequences.pop(truncated.feed, None)


def _fields(proof: forks.Proof) -> dict[str, Any]:
    sides = [format_of(proof.feed).to_proof(bodies) for bodies in (proof.ours, proof.theirs)]
    return {"feed": proof.feed, "sequence": proof.sequence, "exact": proof.exact, "proof": sides}


def _bodies(feed: str, side: Any) -> list[bytes]:
    try:
        return format_of(feed).from_proof(side)
    except (LookupError, TypeError, ValueError):
        raise InvalidMessageError(
            "the proof does not hold: one of its sides is malformed or altered"
        ) from None
