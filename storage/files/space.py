"""How much of the disk is left for what peers send."""

import shutil
import sys
from pathlib import Path

# Unless `disk_reserve` is set, this much stays free, or this share of a small disk.
DEFAULT_RESERVE_BYTES = 1 << 30
DEFAULT_RESERVE_SHARE = 0.1


def spare_bytes(folder: Path | None, reserve: int | None) -> int:
    """What may be written in `folder` before the reserve is touched. None is a home in memory."""
    if folder is None:
        return sys.maxsize
    disk = shutil.disk_usage(folder)
    if reserve is None:
        reserve = min(DEFAULT_RESERVE_BYTES, int(disk.total * DEFAULT_RESERVE_SHARE))
    return disk.free - reserve
