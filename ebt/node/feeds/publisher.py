"""Writes to the own feed."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.node.arguments import true_or_false, whole_number
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Stored
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.runtime import now_ms
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import contacts, readers, sealing, signing
from ebt_node.storage.feeds.signing import Signed
from ebt_node.storage.formats import classic, grants
from ebt_node.storage.formats.messages import Message
from ebt_node.storage.keys.identity import Identity

# One call is one transaction, and nothing else is stored meanwhile.
MAX_CONTENTS = 100_000

Content = dict[str, Any] | str
Compose = Callable[[sqlite3.Connection, Identity, str], list[contacts.Content]]


class Publisher:
    """Signs and commits messages, and whatever else is signed, once the fork guard lets it."""

    def __init__(
        self, identity: Identity, committer: Committer, guard: ForkGuard, emit: Emit
    ) -> None:
        self._identity = identity
        self._committer = committer
        self._guard = guard
        self._emit = emit

    async def publish(
        self, contents: Iterable[Content], expect: int | None = None, *, force: bool = False
    ) -> list[Message]:
        if isinstance(contents, dict | str) or not isinstance(contents, Iterable):
            raise InvalidInputError("publish_many takes a list of contents; use publish for one")
        batch, me = list(islice(contents, MAX_CONTENTS + 1)), self._identity
        if len(batch) > MAX_CONTENTS:
            raise InvalidInputError(f"over {MAX_CONTENTS} contents at once; publish them in parts")
        if any(map(grants.is_about_keys, batch)):
            raise InvalidInputError("that type is for the node's own use; use `share` or `unshare`")
        if expect is not None:
            whole_number("expect", expect)
        signed = await self.sign(
            me.id, lambda db: signing.publish(db, me, batch, now_ms(), expect), force=force
        )
        return [classic.decode_message(body, received) for body, received in signed.bodies]

    async def publish_private(self, content: Content, to: Sequence[str], *, force: bool) -> Message:
        addressed = sealing.addressed(self._identity.id, content, to)
        if not (isinstance(addressed, dict) and addressed.get("recps")):
            raise InvalidInputError("a private message needs a recipient; name one, or `me`")
        return (await self.publish([addressed], force=force))[0]

    async def change_contact(self, contact: str, compose: Compose, force: bool) -> Message:
        """Publish what one of the functions in `contacts` composes."""
        me = self._identity
        if contact == me.id:
            raise InvalidInputError("that is your own feed; give another's id")

        def change(db: sqlite3.Connection) -> Signed:
            signed = signing.publish(db, me, compose(db, me, contact), now_ms())
            readers.catch_up(db, me)  # A block removes a reader, even if its message is then lost.
            return signed

        signed = await self.sign(me.id, change, force=force)
        return classic.decode_message(*signed.bodies[0])

    async def sign(
        self,
        feed: str,
        change: Callable[[sqlite3.Connection], Signed],
        *,
        force: bool = False,
        with_main: bool = False,
        on_committed: Callable[[], object] = lambda: None,
    ) -> Signed:
        """Every signature goes through here. `on_committed` runs before others hear of it.

        `with_main` makes a log wait for the main feed's hold too.
        """
        force = true_or_false("force", force)
        overridden = await self._guard.wait_until_signable(feed, force=force, with_main=with_main)

        def committed(signed: Signed) -> None:
            on_committed()
            self._guard.signed(feed, overridden)
            self._emit(Stored(signed.outcomes, signed_here=True))

        return await self._committer.submit(change, committed)
