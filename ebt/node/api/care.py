"""Checking, explaining and mending what a node holds."""

from collections.abc import Callable

from ebt_node.node import chores, verifying
from ebt_node.node.api.base import Base
from ebt_node.node.verifying import Verification


class Care(Base):
    async def verify(
        self, *, on_progress: Callable[[int, int], object] | None = None
    ) -> Verification:
        """Check the file, and every checksum, signature, chain, head and index in it."""
        return verifying.report(await chores.audit(self._parts.store, on_progress))
