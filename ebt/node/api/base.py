"""Opening and closing a node."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from ebt_node.errors import EbtError, InvalidInputError, StorageError
from ebt_node.node.config import audience
from ebt_node.node.config.loading import load_config
from ebt_node.node.config.settings import (
    Config,
)
from ebt_node.node.opening import open_home, open_home_readonly
from ebt_node.node.parts import Parts, assemble
from ebt_node.node.waiting import Tasks
from ebt_node.storage.db.store import to_the_end
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import read_secret

FilePath = str | os.PathLike[str]


class Base:
    def __init__(
        self,
        home: FilePath | None,
        *,
        listen: str | None = None,
        libp2p: str | None = None,
        lan: bool = False,
        external: str | None = None,
        caps: str | None = None,
        hops: int | None = None,
        logs: str | Sequence[str] | None = None,
        connect: str | Sequence[str] | None = None,
        join: str | Sequence[str] | None = None,
        allow: str | Sequence[str] | None = None,
        router: str | None = None,
        secret: FilePath | None = None,
        readonly: bool = False,
        redial: bool = True,
        wait: float = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`home` is a folder, made if need be by a writer, or None to keep everything in memory.

        The node is reachable only as `listen`, `libp2p` and `lan` say. The other settings, and
        any more in `settings`, override those of the home's `config.toml`.

        `secret` is an SSB secret file to restore. A `readonly` node takes no lock, so it can read
        beside a running one. Without `redial`, the node dials nobody by itself. `wait` is how
        many seconds to wait for another process to release the home.
        """
        if readonly and (home is None or secret is not None):
            raise InvalidInputError("a read-only node needs a home, and can restore no secret")
        if home is not None and not (isinstance(home, str | os.PathLike) and os.fspath(home)):
            raise InvalidInputError("the home must be a folder's path, or None for memory")
        self._home = None if home is None else Home.at(home)
        self._reachable_at: dict[str, Any] = {"listen": listen, "libp2p": libp2p, "lan": lan}
        named = {
            "external": external,
            "caps": caps,
            "hops": hops,
            "logs": logs,
            "connect": connect,
            "join": join,
            "allow": allow,
            "router": router,
        }
        given = {name: value for name, value in named.items() if value is not None}
        self._settings = {**(settings or {}), **given, **self._reachable_at}
        self._secret = secret
        self._readonly = readonly
        self._redial = redial and not readonly
        self._wait = wait
        self._opened: Parts | None = None
        self._stack: AsyncExitStack | None = None
        # From the start of opening to the end of closing.
        self._is_in_use = False
        self._errands = Tasks()

    async def __aenter__(self) -> Self:
        if self._is_in_use:
            raise StorageError("the node is already open")
        self._is_in_use = True
        stack = AsyncExitStack()
        stack.callback(setattr, self, "_is_in_use", False)
        try:
            await self._open(stack)
        except BaseException as error:
            self._opened = None
            await _unwind(stack, error)
            raise
        self._stack = stack
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close(None)

    async def _open(self, stack: AsyncExitStack) -> None:
        home = self._home
        settings = replace(self._load_settings(), **self._reachable_at)
        if self._readonly and home is not None:
            opening = open_home_readonly(home, wait=self._wait)
        else:
            secret = None if self._secret is None else read_secret(self._secret)
            opening = open_home(home, wait=self._wait, secret=secret)
        opened = await stack.enter_async_context(opening)
        self._opened = await stack.enter_async_context(assemble(home, settings, opened))
        await self._install(self._opened, stack)
        if not self._readonly:
            await self._go_online(self._opened, stack)
            if home is not None:
                await audience.remember(opened.store, home, settings)
        self._errands = Tasks()
        stack.push_async_callback(self._errands.close)

    async def _close(self, error: BaseException | None) -> None:
        stack, self._stack = self._stack, None
        if stack is not None:
            await _unwind(stack, error)

    def _load_settings(self) -> Config:
        return load_config(self._home.config if self._home else None, self._settings)

    @property
    def id(self) -> str:
        """This node's feed id."""
        return self._parts.identity.id

    @property
    def _parts(self) -> Parts:
        if self._opened is None:
            raise StorageError("the node is not open; use it inside `async with Node(...)`")
        return self._opened

    @property
    def _writer(self) -> Parts:
        """The parts, for a call that changes the home or uses the network."""
        if self._readonly:
            raise StorageError("this node was opened read-only; open it without `readonly`")
        if self._parts.ledger.closed:
            raise StorageError("the node is closed; use it inside `async with Node(...)`")
        return self._parts

    async def _install(self, parts: Parts, stack: AsyncExitStack) -> None:
        """A subject adds its services here, before any peer connects. Call super() first."""

    async def _go_online(self, parts: Parts, stack: AsyncExitStack) -> None:
        """A subject listens and dials here. Call super() first."""

    def _feed_key(self, feed: str, log: str | None = None) -> str:
        """The key of a feed, or of one of its logs, from what a user wrote."""
        author = self.id if feed == "me" else ids.parse_feed_id(feed)
        return author if log is None else ids.log_key(author, log)


def parts_of(node: Base) -> Parts:
    """For the package's own upper layers. Apps get only the node's methods."""
    return node._parts


async def abandon(node: Base, error: EbtError) -> None:
    """Close a node whose first job was refused. A home that was made for that job goes too."""
    await node._close(error)


async def _unwind(stack: AsyncExitStack, error: BaseException | None) -> None:
    """No cancellation cuts this short, since a half-closed node would keep its lock."""
    if isinstance(error, EbtError):
        await to_the_end(stack.__aexit__(type(error), error, None))
    else:
        await to_the_end(stack.aclose())


def path_of(file: object) -> Path:
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidInputError(f"{file!r} is not a file's path; name a file")
    return Path(name)


def whole_number(name: str, value: object, lowest: int = 1) -> int:
    if type(value) is not int or value < lowest:
        raise InvalidInputError(f"{name} must be a whole number from {lowest}, not {value!r}")
    return value
