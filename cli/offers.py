"""The feeds and logs that the shell may complete, read straight from the home's store.

Nothing is made, migrated or locked, and a home that cannot be read has nothing to offer.
"""

import os
import re
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress

import click
from click.shell_completion import CompletionItem

from ebt_node.errors import EbtError
from ebt_node.storage.db import database
from ebt_node.storage.feeds import listing, lookup
from ebt_node.storage.files.home import Home, default_home

MAX_OFFERS = 200

# Strangers write the names. One is offered only if no shell could take a part of it for syntax.
_INERT = re.compile(r"[\w@][\w@ .+/=:\-\xa1-\U0010ffff]*")


def feeds(
    context: click.Context, typed: str, *, by_name: bool, with_log: bool
) -> list[CompletionItem]:
    def find(db: sqlite3.Connection) -> list[str]:
        found = ["me"]
        if typed.startswith("@") or not (typed or by_name):
            found += lookup.ids_starting(db, typed or "@")
        elif by_name:
            found += (name for _, name in lookup.names(db) if not name.startswith("@"))
        author, slash, _ = typed.rpartition("/")
        if with_log and slash and (by_name or lookup.is_whole(author)):
            found += (f"{author}/{log}" for log in _logs_of(db, author))
        return found

    return _offers(context, typed, find)


def logs(context: click.Context, typed: str, author: str | None) -> list[CompletionItem]:
    """With no author, those of all."""
    return _offers(context, typed, lambda db: _logs_of(db, author))


def _logs_of(db: sqlite3.Connection, author: str | None) -> list[str]:
    if author is None:
        return lookup.log_names(db)
    found = lookup.matches(db, author)
    return lookup.log_names(db, found[0].feed) if len(found) == 1 else []


def _offers(
    context: click.Context, typed: str, find: Callable[[sqlite3.Connection], list[str]]
) -> list[CompletionItem]:
    with suppress(EbtError, sqlite3.Error, OSError, UnicodeError):
        # The shell has yet to expand what was typed.
        home = Home.at(os.path.expandvars(context.meta.get("home", "")) or default_home())
        with closing(database.open_reader(home.store)) as db:
            words = sorted(
                {word for word in find(db) if word.startswith(typed) and _is_inert(word)}
            )
            # The last one stays, or the shell would insert a start that only the first ones share.
            del words[MAX_OFFERS - 1 : -1]
            names = {
                feed: name for feed, name in listing.names(db, words).items() if _is_inert(name)
            }
            return [CompletionItem(word, help=names.get(word)) for word in words]
    return []


def _is_inert(text: str) -> bool:
    return text.isprintable() and _INERT.fullmatch(text) is not None
