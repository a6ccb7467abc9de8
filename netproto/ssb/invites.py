"""Invite codes: a pub's address, and the seed of a key that the pub expects."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import replace

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.sockets import NO_TOR
from ebt_node.netproto.ssb.address import Address, alternatives, parse_address
from ebt_node.netproto.ssb.room_address import PubAddress, RoomAddress, parse_ssb_alternative

USE = "invite.use"
# JavaScript clients look for exactly these words.
ALREADY_FOLLOWING = "already following"
EXPIRED = "invite has expired"


def format_code(pub: Address, seed: bytes) -> str:
    return f"{pub.host}:{pub.port}:{pub.id}~{b64encode(seed).decode()}"


def parse_code(text: str) -> tuple[tuple[PubAddress, ...], bytes]:
    """The pub's addresses and the seed. An error quotes no part of the code, which is a secret."""
    try:
        found = list(filter(None, map(parse_ssb_alternative, alternatives(text))))
        first = found[0] if found else parse_address(text)
    except InvalidInputError as error:
        if str(error) == NO_TOR:
            raise
        raise InvalidInputError(
            "that is not an invite, or only part of one; copy all of it, which starts with"
            " ebt-invite or has the form HOST:PORT:@KEY.ed25519~SEED"
        ) from None
    ways = [one for one in found if one.id == first.id and not isinstance(one, RoomAddress)]
    if (seed := next((one.seed for one in ways if one.seed is not None), None)) is None:
        raise InvalidInputError("that is an address, not an invite; give it to `connect` or `sync`")
    return tuple(replace(one, seed=None) for one in ways), seed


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
