"""Small text files, as people really save them."""

import os
from pathlib import Path

from ebt_node.errors import InvalidInputError


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from None
