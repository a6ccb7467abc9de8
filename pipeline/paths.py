"""The paths that jobs are given, which must all be of the local file system."""

import os
import re
from pathlib import Path

from ebt_node.errors import InvalidInputError

Location = str | os.PathLike[str]

# One slash, since a `Path` drops the second. Two letters or more, since one is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def local_path(location: Location) -> Path:
    """Left alone, `s3://bucket` would be taken for a folder named `s3:`."""
    text = os.fspath(location)
    if not text:
        raise InvalidInputError("a path is empty; name a file or a folder")
    if url := _URL.match(text):  # Only its scheme is quoted, since a URL may hold a password.
        raise InvalidInputError(
            f"{url[1]}: is the start of a URL, and the pipeline takes only paths;"
            " mount that storage, and give its folder"
        )
    return Path(os.path.expanduser(text))
