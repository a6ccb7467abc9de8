"""What the sockets of SSB and of libp2p must both do."""

import asyncio
import socket
from unittest.mock import Mock

import pytest

from ebt_node.errors import NetworkError
from ebt_node.netproto.libp2p import limits as libp2p_limits
from ebt_node.netproto.libp2p import yamux_socket as libp2p
from ebt_node.netproto.libp2p.noise import Records
from ebt_node.netproto.ssb import limits as ssb_limits
from ebt_node.netproto.ssb import muxrpc_socket as ssb
from ebt_node.netproto.ssb.handshake import Session

KEY, NONCE = bytes(32), bytes(24)


def muxrpc_socket(transport):
    framed = ssb.MuxrpcSocket(
        transport, Session(KEY, KEY, NONCE, KEY, NONCE), ssb_limits.TransportLimits()
    )
    framed.owner = Mock()
    framed.start()
    return framed


def yamux_socket(transport):
    limits = libp2p_limits.TransportLimits()
    framed = libp2p.YamuxSocket(transport, Records(KEY, KEY), limits, name="peer", dialled=True)
    framed.start(b"")
    return framed


@pytest.mark.parametrize("make_socket", [muxrpc_socket, yamux_socket])
async def test_a_socket_can_be_aborted_after_its_last_bytes_have_drained(make_socket):
    ours, theirs = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
    framed = make_socket(transport)
    transport.write(bytes(1 << 23))  # More than the kernel takes at once.
    reader, writer = await asyncio.open_connection(sock=theirs)
    writer.write_eof()
    await reader.read()
    await framed.released.wait()

    framed.abort(NetworkError("too late"))

    assert "hung up" in str(framed.error)
    writer.close()
    await writer.wait_closed()
