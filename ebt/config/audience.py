"""Whom a node talks to: its network, its allow list and its members. A copy must be as closed.

Those three can also be set by a flag, the environment or an argument, which no file shows. So the
store remembers where they differed from `config.toml`.
"""

import json
import sqlite3
import tomllib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from ebt_node.config import config_file
from ebt_node.config.settings import Config, section
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_caps
from ebt_node.storage.db import database, meta
from ebt_node.storage.db.store import Store
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys import ids

_OVERRIDES = "audience"


@dataclass(frozen=True, slots=True)
class Audience:
    """Who may talk to a node: those on its network, and among them those that it lists."""

    caps: str = ids.to_base64(MAIN_NETWORK)
    # Sorted. With neither this nor `members_of`, everyone may.
    allow: tuple[str, ...] | None = None
    members_of: str | None = None

    @classmethod
    def of(cls, settings: Config) -> "Audience":
        allow = None if settings.allow is None else tuple(sorted(set(settings.allow)))
        return cls(ids.to_base64(parse_caps(settings.caps)), allow, settings.members_of)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Audience":
        """From settings that have not been checked yet."""
        given = {name: values[name] for name in asdict(cls()) if values.get(name) is not None}
        return cls.of(section(Config, given))

    @classmethod
    def in_config(cls, text: str) -> "Audience":
        try:
            return cls.read(tomllib.loads(text))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InvalidInputError(f"config.toml is not valid TOML: {error}") from None

    @property
    def is_private(self) -> bool:
        return parse_caps(self.caps) != MAIN_NETWORK

    def within(self, other: "Audience") -> "Audience":
        """No more open than either. Of two private networks, this one's is taken."""
        caps = self.caps if self.is_private else other.caps
        for one, another in ((self, other), (other, self)):
            if one.allow is None and one.members_of is None:
                return replace(another, caps=caps)
        if self.members_of != other.members_of:
            return Audience(caps, ())  # Whom both let in depends on what a feed says next.
        if self.allow is None or other.allow is None:
            return Audience(caps, None, self.members_of)
        return Audience(caps, tuple(sorted(set(self.allow) & set(other.allow))), self.members_of)

    def beyond(self, other: "Audience") -> dict[str, Any]:
        """The settings that would turn `other` into this."""
        return {key: value for key, value in asdict(self).items() if value != getattr(other, key)}


def config_text(home: Home | None) -> str:
    return "" if home is None else config_file.read(home.config)


async def remember(store: Store, home: Home, settings: Config) -> None:
    """Store how the audience differs from the file. Only a node that listens may widen it."""
    text = config_text(home)
    filed = Audience.in_config(text)
    now, before = Audience.of(settings).beyond(filed), await store.read(overrides, text)
    if not (settings.listen or settings.libp2p):
        now |= before
    stored = json.dumps({"set": now, "filed": asdict(filed)} if now else {}, sort_keys=True)
    if stored != (await store.read(meta.get, _OVERRIDES) or "{}"):
        await store.write(meta.put, _OVERRIDES, stored)


def overrides(db: sqlite3.Connection, text: str) -> dict[str, Any]:
    """The stored overrides of a config with this text. An edit since then may narrow them."""
    try:
        stored = json.loads(meta.get(db, _OVERRIDES) or "{}")
        given, then = stored.get("set", {}), Audience.read(stored.get("filed", {}))
        last = Audience.read(given)
    except (ValueError, TypeError, AttributeError):
        return {"allow": ()}  # It is damaged, so nobody is known to have been let in.
    filed = Audience.in_config(text)
    edited = filed.beyond(then)
    narrowed = replace(filed, members_of=None).within(replace(last, members_of=None))
    narrowed = replace(narrowed, members_of=filed.members_of or last.members_of)
    return {
        key: getattr(narrowed if key in edited else last, key)
        for key in asdict(last)
        if key in given
    }


def forget_overrides(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM meta WHERE key = ?", (_OVERRIDES,))


def effective(
    text: str, remembered: Mapping[str, Any], present: Audience | None = None
) -> Audience:
    """The narrowest audience that a config, its stored overrides and `present` allow."""
    filed = Audience.in_config(text)
    given = {} if present is None else present.beyond(filed)
    last, now = (
        replace(filed, **{**a, **b}) for a, b in ((given, remembered), (remembered, given))
    )
    found = last.within(now)
    return found if found.is_private else replace(found, caps=filed.caps)


def output_mode(home: Home | None, present: Audience) -> int:
    """The permissions for a file of this node's data: its owner's alone, unless it is public."""
    is_public = present == Audience()
    if is_public and home is not None:
        with (
            database.storage_errors(home.store),
            closing(database.connect_existing(home.store)) as db,
        ):
            text = config_text(home)
            is_public = effective(text, overrides(db, text)) == Audience()
    return 0o666 if is_public else 0o600
