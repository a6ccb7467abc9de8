"""What the SSB and the libp2p link must both do with a socket."""

import asyncio
import socket
from unittest.mock import Mock

import pytest

from ebt_node.errors import NetworkError
from ebt_node.netproto.libp2p import limits as libp2p_limits
from ebt_node.netproto.libp2p import link as libp2p
from ebt_node.netproto.libp2p.noise import Records
from ebt_node.netproto.ssb import limits as ssb_limits
from ebt_node.netproto.ssb import link as ssb
from ebt_node.netproto.ssb.handshake import Session

KEY, NONCE = bytes(32), bytes(24)


def ssb_link(transport):
    link = ssb.Link(transport, Session(KEY, KEY, NONCE, KEY, NONCE), ssb_limits.TransportLimits())
    link.owner = Mock()
    link.start()
    return link


def libp2p_link(transport):
    limits = libp2p_limits.TransportLimits()
    link = libp2p.Link(transport, Records(KEY, KEY), limits, name="peer", dialled=True)
    link.start(b"")
    return link


@pytest.mark.parametrize("make_link", [ssb_link, libp2p_link])
async def test_a_link_can_be_aborted_after_its_last_bytes_have_drained(make_link):
    ours, theirs = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
    link = make_link(transport)
    transport.write(bytes(1 << 23))  # More than the kernel takes at once.
    reader, writer = await asyncio.open_connection(sock=theirs)
    writer.write_eof()
    await reader.read()
    await link.released.wait()

    link.abort(NetworkError("too late"))

    assert "hung up" in str(link.error)
    writer.close()
    await writer.wait_closed()
