"""`invite.create`, as ssb-invite has it."""

from dataclasses import replace
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.muxrpc_api.options import Options
from ebt_node.netproto.ssb import invites
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.node.invites import codes
from ebt_node.node.node import Node, services_of
from ebt_node.storage.keys import ids


async def create(node: Node, arguments: list[Any]) -> str:
    """Like ssb-invite's, the code never expires. A `modern` one is for a WebSocket."""
    known = "uses", "note", "external", "modern"
    options = Options("invite.create", arguments, known, bare="uses")
    if options.flag("modern") and not services_of(node).websocket.addresses():
        raise InvalidInputError("a modern invite is for a WebSocket; serve with --ws HOST:PORT")
    uses = options.whole_number("uses", 1) or 1
    note = options.text("note") if "note" in options else None
    host, port = parse_host_port(options.text("external"), 0) if "external" in options else ("", 0)
    if options.flag("modern") and host:
        raise InvalidInputError("a modern invite takes no external; set ws_external instead")
    code = codes.parse(await node.create_invite(uses, days=None, note=note))
    if options.flag("modern"):
        return f"{node.ws_address}:{ids.to_base64(code.seed)}"
    usual = services_of(node).tcp.addresses()[0]
    address = replace(usual, host=host or usual.host, port=port or usual.port)
    return invites.format_code(address, code.seed)
