"""Keeps what peers send from using the disk's reserve, and seldom asks the disk."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from ebt_node.errors import StorageError
from ebt_node.node.replication.in_flight import MAX_BYTES_IN_FLIGHT
from ebt_node.storage.db import vacuum
from ebt_node.storage.db.store import Store

# The disk's free space is looked at again after this much has been stored.
ALLOWANCE_BYTES = 256 << 10
# With less than this to spare, a relay drops what it has delivered, so that it need not pause.
MARGIN_BYTES = 4 * MAX_BYTES_IN_FLIGHT
# Fetching that has been paused goes on once this much can be written.
RESUME_BYTES = 2 * MAX_BYTES_IN_FLIGHT
NO_SPACE = (
    "cannot store more without using the disk's reserve; free some space, or lower disk_reserve"
)


class DiskSpace:
    """Says whether received records may be stored, and frees space when little is left."""

    def __init__(
        self,
        store: Store,
        spare_bytes: Callable[[], int],
        free_space: Callable[[int], Awaitable[None]],
    ) -> None:
        """`spare_bytes` says how much of the disk is free beyond its reserve."""
        self._store = store
        self._spare_bytes = spare_bytes
        self._free_space = free_space
        # What may still be stored before the disk is asked again.
        self._allowance = 0
        self.may_be_short = True

    def take(self, size: int) -> bool:
        """Count so many bytes as stored, if they fit."""
        if size > self._allowance:
            spare = self._spare_bytes()
            self._allowance = min(spare, max(size, ALLOWANCE_BYTES))
            self.may_be_short = spare - size < MARGIN_BYTES
        if size > self._allowance:
            return False
        self._allowance -= size
        return True

    async def keep_margin(self) -> None:
        with suppress(StorageError):  # The next commit finds out whether there is space.
            await self._free_space(MARGIN_BYTES)
        self.may_be_short = self._spare_bytes() < MARGIN_BYTES

    async def has_recovered(self) -> bool:
        """After a failed commit. Only a write shows it, since a quota leaves the disk free."""
        await self.keep_margin()
        if self._spare_bytes() < RESUME_BYTES:
            return False
        try:
            await self._store.write(vacuum.prove_space, RESUME_BYTES)
        except StorageError:
            return False
        return True
