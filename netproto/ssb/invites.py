"""Invite codes: a pub's address, and the seed of a key that the pub expects."""

from base64 import b64encode
from dataclasses import replace

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import Address, parse_address

USE = "invite.use"
# JavaScript clients look for exactly these words.
ALREADY_FOLLOWING = "already following"
EXPIRED = "invite has expired"


def format_code(pub: Address, seed: bytes) -> str:
    return f"{pub.host}:{pub.port}:{pub.id}~{b64encode(seed).decode()}"


def parse_code(text: str) -> tuple[Address, bytes]:
    """The pub's address and the seed. An error quotes no part of the code, which is a secret."""
    try:
        address = parse_address(text)
    except InvalidInputError:
        raise InvalidInputError(
            "that is not an invite; copy all of it, in the form HOST:PORT:@KEY.ed25519~SEED"
        ) from None
    if address.seed is None:
        raise InvalidInputError("that is an address, not an invite; give it to `connect` or `sync`")
    return replace(address, seed=None), address.seed
