"""Invite codes: a pub's address, and the seed of a key that the pub expects."""

import json
import re
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import replace

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.sockets import NO_TOR
from ebt_node.netproto.ssb.address import (
    Address,
    alternatives,
    parse_address,
    parse_alternative,
)

USE = "invite.use"
# JavaScript clients look for exactly these words.
ALREADY_FOLLOWING = "already following"
EXPIRED = "invite has expired"

# Every room's open invite ends in these words, which also pass for a seed.
_ROOM_SEED = b64decode("SSB+Room+PSK3TLYC2T86EHQCUHBUHASCASE18JBV24=")
_ROOM_LINK = re.compile(r"/join\?token=|action=claim-http-invite")
_FOR_A_ROOM = (
    "that invite is for a room, which holds no feeds and which this node cannot use;"
    " ask for a pub's invite"
)


def format_code(pub: Address, seed: bytes) -> str:
    return f"{pub.host}:{pub.port}:{pub.id}~{b64encode(seed).decode()}"


def parse_code(text: str) -> tuple[tuple[Address, ...], bytes]:
    """The pub's addresses and the seed. An error quotes no part of the code, which is a secret."""
    try:
        address = parse_address(text)
        others = list(filter(None, map(parse_alternative, alternatives(text))))
    except InvalidInputError as error:
        if str(error) == NO_TOR:
            raise
        if isinstance(text, str) and _ROOM_LINK.search(text):
            raise InvalidInputError(_FOR_A_ROOM) from None
        raise InvalidInputError(
            "that is not an invite, or only part of one; copy all of it, which starts with"
            " ebt-invite or has the form HOST:PORT:@KEY.ed25519~SEED"
        ) from None
    if address.seed is None:
        raise InvalidInputError("that is an address, not an invite; give it to `connect` or `sync`")
    if address.seed == _ROOM_SEED:
        raise InvalidInputError(_FOR_A_ROOM)
    return tuple(replace(one, seed=None) for one in others if one.id == address.id), address.seed


def shows_follow(answer: object, pub: str, feed: str) -> bool:
    """Whether an answer to `invite.use` is the message in which the pub follows the feed."""
    match answer:
        case {"value": message} | {"Message": message}:
            answer = message
    match answer:
        case {"Raw_": str(stored)}:  # go-ssb answers with its own record of the message.
            with suppress(ValueError, RecursionError):
                answer = json.loads(b64decode(stored))
    match answer:
        case {"author": author, "content": {"contact": contact, "following": True}}:
            return bool(author == pub and contact == feed)
    return False
