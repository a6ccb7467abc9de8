"""The HTTP tokens that the owner has made, beside the one in the home's file `token`.

Each is a file in the home's folder `tokens`, named by the token's hash. They are not in the store,
so that no backup can bring a revoked one back. To revoke is to delete, which a full disk allows.
"""

import asyncio
import json
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from ebt_node import pasted
from ebt_node.errors import InvalidInputError, NotFoundError, StorageError
from ebt_node.node.arguments import check_note
from ebt_node.storage.db.store import to_the_end
from ebt_node.storage.files import atomic_write

MAX_TOKENS = 256
# It marks a token as a secret, and keeps a command from taking one for an option.
PREFIX = "ebt_"
ID_DIGITS = 12

_FILE_NAME = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True, slots=True)
class Token:
    """What is kept of a token. Nothing in it is secret."""

    # The start of its hash.
    id: str
    read_only: bool
    # Seconds since 1970.
    created: float
    note: str | None


def hash_of(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()


def parse_token_file(name: str, data: bytes) -> Token:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"read_only": bool(only), "created": float(created), "note": str() | None as note}:
            return Token(name[:ID_DIGITS], only, created, note)
    raise StorageError(f"the file tokens/{name} in the home is damaged; delete it to revoke it")


class Tokens:
    """Makes, finds and revokes tokens, and tells those who serve a token of its end."""

    def __init__(self, folder: Path | None, *, is_writer: bool) -> None:
        """A node in memory has no folder."""
        self._folder = folder
        self._is_writer = is_writer
        self._by_hash: dict[str, Token] = {}
        self._is_loaded = False
        self._turn = asyncio.Lock()
        self._watchers: dict[Callable[[], object], Token] = {}

    async def load(self) -> None:
        """The home's writer reads the folder once, since nobody else changes it."""
        async with self._turn:
            if self._folder is not None and not self._is_loaded:
                self._by_hash = await asyncio.to_thread(_read, self._folder)
                self._is_loaded = self._is_writer

    def find(self, text: str) -> Token | None:
        """Among those that were loaded."""
        return self._by_hash.get(hash_of(text))

    def holds(self, token: Token) -> bool:
        return token in self._by_hash.values()

    async def given_out(self) -> list[Token]:
        await self.load()
        return sorted(self._by_hash.values(), key=lambda token: token.created)

    async def create(self, read_only: bool, note: str | None) -> str:
        check_note(note)
        text = PREFIX + secrets.token_urlsafe(32)
        await self.load()
        await to_the_end(self._add(hash_of(text), read_only, note))
        return text

    async def revoke(self, which: str) -> None:
        if not isinstance(which, str):
            raise InvalidInputError("name the token by its id, or by the token itself")
        await self.load()
        await to_the_end(self._remove(pasted.unwrap(which)))

    @contextmanager
    def watching(self, token: Token, on_revoked: Callable[[], object]) -> Iterator[None]:
        self._watchers[on_revoked] = token
        try:
            yield
        finally:
            del self._watchers[on_revoked]

    async def _add(self, name: str, read_only: bool, note: str | None) -> None:
        if self._folder is None:
            raise InvalidInputError("a node in memory serves no HTTP; give it a home")
        async with self._turn:
            if len(self._by_hash) >= MAX_TOKENS:
                raise InvalidInputError(f"there are {MAX_TOKENS} tokens, the limit; revoke one")
            token = Token(name[:ID_DIGITS], read_only, time.time(), note)
            await asyncio.to_thread(_write, self._folder / name, token)
            self._by_hash[name] = token

    async def _remove(self, which: str) -> None:
        async with self._turn:
            ids = {token.id: name for name, token in self._by_hash.items()}
            name = ids.get(which) or hash_of(which)
            if self._folder is None or name not in self._by_hash:
                raise NotFoundError(
                    "there is no such token; `ebt-node token list` gives their ids. To change the"
                    " one in the home's file `token`, delete that file and restart `serve`"
                )
            await asyncio.to_thread(_delete, self._folder / name)
            revoked = self._by_hash.pop(name)
        for on_revoked, token in list(self._watchers.items()):
            if token is revoked:
                on_revoked()


def _read(folder: Path) -> dict[str, Token]:
    with _failing_to("read", folder):
        files = folder.iterdir() if folder.exists() else ()
        return {
            file.name: parse_token_file(file.name, file.read_bytes())
            for file in files
            if _FILE_NAME.fullmatch(file.name)
        }


def _write(file: Path, token: Token) -> None:
    fields = {"read_only": token.read_only, "created": token.created, "note": token.note}
    with _failing_to("write to", file.parent):
        file.parent.mkdir(0o700, exist_ok=True)
        atomic_write.sync_folder(file.parent.parent)
        with atomic_write.replacing(file, 0o600) as output:
            output.write(json.dumps(fields).encode())


def _delete(file: Path) -> None:
    with _failing_to("delete from", file.parent):
        file.unlink(missing_ok=True)
        if file.parent.exists():
            atomic_write.sync_folder(file.parent)


@contextmanager
def _failing_to(verb: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {verb} {folder}: {error.strerror}; mend that first") from None
