"""Turns the names and short ids in a command's arguments into ids, or says why it will not."""

import shlex
from contextlib import suppress
from typing import Any

from ebt_node import pasted
from ebt_node.cli.app import App
from ebt_node.cli.parameters import FeedType, texts_in
from ebt_node.errors import EbtError, InvalidInputError
from ebt_node.netproto.libp2p.keys import parse_peer_id
from ebt_node.netproto.libp2p.multiaddr import is_multiaddr
from ebt_node.storage.feeds.lookup import Match, is_whole
from ebt_node.storage.keys import ids
from ebt_node.web.operations.lookup import Matches, matching_feeds, matching_peers

# A longer text that matches nothing was meant as a whole id, and the node says what is wrong.
MAX_SHORT_CHARACTERS = 43


class FeedArguments:
    """The arguments of one command that have a `FeedType`."""

    def __init__(self, app: App, types: dict[str, FeedType], arguments: dict[str, Any]) -> None:
        self._app = app
        self._types = types
        self._arguments = arguments
        self._taken: dict[str, str] = {}

    def resolved(self) -> dict[str, Any]:
        """All the arguments. Where only a whole id will do, nothing is looked up."""
        arguments = dict(self._arguments)
        for name, kind in self._types.items():
            found = [self._resolve(text, kind) for text in texts_in(self._arguments[name])]
            if any(log is not None for _, log in found):
                arguments["log"] = _one_log([log for _, log in found], arguments["log"])
            if found:
                feeds = tuple(feed for feed, _ in found)
                arguments[name] = feeds if isinstance(arguments[name], tuple) else feeds[0]
        for text, feed in self._taken.items():
            self._app.out.note(f"Taking {text!r} to mean {feed}")
        return arguments

    def refusal(self) -> InvalidInputError | None:
        """For a command that has refused its input: the ids to use in place of a name, if any."""
        names = (name for name, kind in self._types.items() if kind.whole)
        texts = (text for name in names for text in texts_in(self._arguments[name]))
        with suppress(EbtError):  # There may be no home, and then the first error stands.
            for text in texts:
                if _is_shorthand(text) and (found := self._app.call(matching_feeds, text)).total:
                    return InvalidInputError(
                        f"{text!r} is not a feed id, and anyone can take a name or a short id;"
                        f" if you mean it, give {_listed(found)}"
                    )
        return None

    def _resolve(self, text: str, kind: FeedType) -> tuple[str, str | None]:
        feed, log = _whole_log(text) or (text, None)
        if log is None and not kind.whole and _is_shorthand(text):
            feed, log = self._look_up(text, kind)
        if log is not None and not kind.with_log:
            raise InvalidInputError(f"{text!r} is a log, and this takes a feed; leave out /{log}")
        return feed, log

    def _look_up(self, text: str, kind: FeedType) -> tuple[str, str | None]:
        found = self._app.call(matching_peers if kind.is_peer else matching_feeds, text)
        what = "peer" if kind.is_peer else "feed"
        if found.total > 1:
            raise InvalidInputError(f"{text!r} fits {found.total:,} {what}s; give {_listed(found)}")
        if found.total:
            self._taken[text] = found.first[0].feed
            return found.first[0].feed, found.first[0].log
        if len(text) > MAX_SHORT_CHARACTERS:
            return text, None
        raise InvalidInputError(
            f"{text!r} is not a feed id, nor the name or short id of a {what} that this node knows;"
            " write @KEY=.ed25519, copied whole"
        )


def _one_log(logs: list[str | None], option: str | None) -> str | None:
    """The log of each `FEED/NAME`, which must be that of `--log` if there is one."""
    meant = {option if log is None else log for log in logs}
    if len(meant) > 1 or option not in (None, *meant):
        raise InvalidInputError(
            "this takes one log's name for all its feeds; give --log NAME alone"
        )
    return meant.pop()


def _whole_log(text: str) -> tuple[str, str] | None:
    """The two parts of `ID/NAME` or `me/NAME`."""
    text = pasted.unwrap(text)
    if text.startswith("me/") and text != "me/":
        return "me", text.removeprefix("me/")
    key = ids.parse_key(text)
    return (key.author, key.name) if key and key.name and key.format is None else None


def _is_shorthand(text: str) -> bool:
    """False for all that the node reads by itself, so that no feed's name can stand in for it."""
    if not text or is_whole(text) or ids.is_feed_key(pasted.unwrap(text)) or _whole_log(text):
        return False
    with suppress(InvalidInputError):
        return not parse_peer_id(text)
    return not (is_multiaddr(text) or pasted.is_invite(text))


def _listed(found: Matches) -> str:
    """Without their names, which could pass for ids, and with no punctuation to be copied."""
    feeds = list(map(_to_paste, found.first))
    more = found.total - len(feeds)
    return " or ".join(feeds) + (f" or one of {more:,} more" if more else "")


def _to_paste(match: Match) -> str:
    """With its log, or `forget` would then take the whole feed."""
    key = match.feed if match.log is None else shlex.quote(f"{match.feed}/{match.log}")
    return key + " (you or one you follow)" * match.is_close
