"""Encrypts a message's content for the recipients that it names, as SSB programs expect."""

from collections.abc import Sequence

from ebt_node.errors import InvalidInputError
from ebt_node.storage.keys import box, ids


def addressed(own_id: str, content: object, to: Sequence[str] = ()) -> object:
    """The content with all its readers in `recps`: those there already, `to`, and the sender.

    Content with no recipient is public, and comes back as it is.
    """
    named = content.get("recps") if isinstance(content, dict) else None
    if named is None and not to:
        return content
    kind = content.get("type") if isinstance(content, dict) else None
    if not isinstance(content, dict) or not isinstance(kind, str) or not kind:
        raise InvalidInputError('the content must be an object with a "type", such as "post"')
    listed = [] if named is None else named if isinstance(named, list | tuple) else [named]
    if not listed and not to:
        raise InvalidInputError('"recps" names nobody; name a reader, or leave it out to be public')
    # The sender could not read its own message otherwise.
    readers = list(dict.fromkeys([*(_feed_of(own_id, one) for one in listed), *to, own_id]))
    if len(readers) > box.MAX_RECIPIENTS:
        raise InvalidInputError(
            f"a private message has at most {box.MAX_RECIPIENTS - 1} recipients besides you,"
            f" and this has {len(readers) - 1}"
        )
    return content | {"recps": readers}


def sealed(own_id: str, content: object) -> object:
    """What is signed for this content: itself if it is public, and otherwise its ciphertext."""
    content = addressed(own_id, content)
    if isinstance(content, dict) and content.get("recps"):
        return box.seal(content, content["recps"])
    return content


def _feed_of(own_id: str, recipient: object) -> str:
    """Older clients write a recipient as `{link, name}`."""
    text = recipient.get("link") if isinstance(recipient, dict) else recipient
    if not isinstance(text, str) or text.endswith(".cloaked"):
        raise InvalidInputError('"recps" must list feed ids; private groups are not supported')
    try:
        return own_id if text == "me" else ids.parse_feed_id(text)
    except InvalidInputError as error:
        raise InvalidInputError(f'in "recps", {error}') from None
