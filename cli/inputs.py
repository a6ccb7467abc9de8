"""Reads what several commands are given: JSON, a message's content, and lists of feeds."""

from collections.abc import Iterable
from typing import Any

import click

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.files import text_files
from ebt_node.storage.files.streams import name_of
from ebt_node.storage.keys import ids


def content_given(text: str | None, content: str | None) -> Any:
    """That of `--content`, or else a post with the text."""
    if content is not None:
        return parse_json(content, "--content")
    if not (text and text.strip()):
        raise InvalidInputError("the text is empty, and a post is for good; write something")
    return {"type": "post", "text": text}


def parse_json(text: str, what: str) -> Any:
    try:
        return canonical.loads_unrounded(text.lstrip("\ufeff"))
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{what} is {error}; JSON puts text in double quotes, as in '\"hello\"'"
        ) from None


def feeds_given(feeds: Iterable[str], file: str | None) -> list[str]:
    """Those in a command's arguments, then those in its `--file`."""
    if not feeds and file is None:
        raise click.UsageError("Give at least one FEED, or --file.")
    return list(dict.fromkeys([*feeds, *(() if file is None else listed_feeds(file))]))


def listed_feeds(file: str) -> list[str]:
    """One a line, perhaps with commas, a comment, or the brackets of a JSON array around them."""
    found = []
    for number, line in enumerate(text_files.read_text(file).split("\n"), 1):
        words = line.partition("#")[0].translate(dict.fromkeys(map(ord, ",;[]\ufeff\x1a"), " "))
        for word in words.split():
            try:
                found.append(word if word == "me" else ids.parse_feed_id(word))
            except InvalidInputError as error:
                raise InvalidInputError(f"{name_of(file)}, line {number}: {error}") from None
    if not found:
        raise InvalidInputError(f"{name_of(file)} names no feed; write one id a line")
    return found
