"""Letting a browser in."""

from typing import NamedTuple

from ebt_node.errors import NotFoundError
from ebt_node.web.operation import SOCKET_ONLY, Call, Needs, operation


class Link(NamedTuple):
    url: str


@operation(SOCKET_ONLY, Needs.SERVER)
async def sign_in_link(call: Call) -> Link:
    """Not a route of the HTTP API, so that a browser's session cannot renew itself."""
    if call.access is None:
        raise NotFoundError("this node serves no HTTP; start it with `ebt-node serve`")
    return Link(call.access.sign_in_link())
