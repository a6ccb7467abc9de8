"""Letting a browser in."""

import re
from typing import NamedTuple

from ebt_node import pasted
from ebt_node.errors import InvalidInputError, NotFoundError
from ebt_node.web.operation import SOCKET_ONLY, Call, Needs, operation

_BASE_URL = re.compile(r"https?://[^\s/?#][^\s?#]*")


class Link(NamedTuple):
    url: str


@operation(SOCKET_ONLY, Needs.SERVER)
async def sign_in_link(call: Call, url: str | None = None) -> Link:
    """Not a route of the HTTP API, so that a browser's session cannot renew itself."""
    if call.access is None:
        raise NotFoundError("this node serves no HTTP; start it with `ebt-node serve`")
    if url is not None and not _BASE_URL.fullmatch(url := pasted.unwrap(url)):
        raise InvalidInputError(
            f"{url[:100]!r} is not the dashboard's URL; write one such as http://localhost:9000"
        )
    return Link(call.access.sign_in_link(url))
