"""Which of two connections to one peer stays. Both ends must choose the same one."""

import time
from typing import Protocol

# Two peers that dial each other within this time are taken to have crossed.
CROSSING_SECONDS = 5.0


class _Connection(Protocol):
    @property
    def dialled(self) -> bool: ...

    @property
    def closed(self) -> bool: ...


def old_one_stays(old: _Connection, since: float, new: _Connection, has_lower_id: bool) -> bool:
    """A newer connection wins, since the old may be dead. If two cross, the lower id's does."""
    if old.closed or old.dialled == new.dialled or time.time() - since > CROSSING_SECONDS:
        return False
    return old.dialled == has_lower_id
