"""Cleans up an id or an address that a person has copied from a chat, a document or a shell."""

import re
from urllib.parse import unquote

# White space, invisible characters, and each kind of quote or bracket that such text arrives in.
_WRAPPING = " \t\r\n\u00a0\u200b\ufeff\"'`<>‘’“”"
_INVITE = re.compile(
    r"ebt-invite[0-9]|\.ed25519~(?!shs:)|~shs:[^:;]{44}:|/join\?token=|claim-http-invite",
    re.IGNORECASE,
)
IS_AN_INVITE = "that is an invite, which is a secret; redeem it with `invite use`"


def is_invite(value: object) -> bool:
    """An error must not quote one, whatever it was mistaken for."""
    return isinstance(value, str) and _INVITE.search(value) is not None


def unwrap(text: str) -> str:
    return text.strip(_WRAPPING)


def base64_in_uri(digits: str) -> str:
    """The padded base64 of 32 bytes, which an `ssb:` URI may escape or write in its URL form."""
    return unquote(digits).replace("-", "+").replace("_", "/").removesuffix("=") + "="
