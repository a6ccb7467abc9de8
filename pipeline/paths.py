"""Tells the paths that jobs are given from URLs."""

import os
import re
from pathlib import Path

from ebt_node.errors import InvalidInputError

Location = str | os.PathLike[str]

# One slash, since a `Path` drops the second. Two letters or more, since one is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")


def is_on_s3(location: Location) -> bool:
    return _scheme_of(location) in ("s3", "s3a")


def is_http(location: Location) -> bool:
    return _scheme_of(location) in ("http", "https")


def local_path(location: Location) -> Path:
    """Left alone, `hdfs://host` would be taken for a folder named `hdfs:`."""
    text = os.fspath(location)
    if not text:
        raise InvalidInputError("a path is empty; name a file or a folder")
    if scheme := _scheme_of(text):  # Nothing more is quoted, since a URL may hold a password.
        raise InvalidInputError(
            f"{scheme}: is the start of a URL, and only a lake or a source to ingest may be one, on"
            " s3://; mount that storage, and give its folder"
        )
    return Path(os.path.expanduser(text))


def _scheme_of(location: Location) -> str | None:
    url = _URL.match(os.fspath(location))
    return url[1].lower() if url else None
