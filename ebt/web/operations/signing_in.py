"""Letting a browser in."""

from typing import TypedDict

from ebt_node.errors import NotFoundError
from ebt_node.web.operation import Call, Needs, operation


class Link(TypedDict):
    url: str


@operation(None, Needs.SERVER)
async def sign_in_link(call: Call) -> Link:
    """It has no route, so that a browser's session cannot renew itself."""
    if call.access is None:
        raise NotFoundError("this node serves no HTTP; start it with `ebt-node serve`")
    return {"url": call.access.sign_in_link()}
