"""Who may use the HTTP API: a token's holder, or a browser that has signed in."""

import asyncio
import ipaddress
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from ebt_node.config.settings import Config
from ebt_node.errors import StorageError
from ebt_node.netproto.interfaces import is_loopback
from ebt_node.node.tokens import Token, Tokens, hash_of
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.files.text_files import read_text
from ebt_node.web.error_codes import ForbiddenError, UnauthorizedError
from ebt_node.web.roles import Role

MIN_TOKEN_CHARACTERS = 16
CODE_SECONDS = 10 * 60
SESSION_SECONDS = 7 * 24 * 3600
# The most sign-in codes, and the most sessions. Past it, the oldest expires.
MAX_SECRETS = 256
SIGN_IN_PATH = "/signin"
REVOKED = "the token was revoked; ask the node's owner for another"

Result = TypeVar("Result")

# By the role that the route needs.
_REFUSALS = {
    Role.READ_ONLY: "a signed-in browser sees only what the dashboard shows; send a token",
    Role.READ_WRITE: "this needs a token that is not read-only; `ebt-node token create` makes one",
    Role.OWNER: "only the token in the home's file `token` may do this; send that one",
}


def load_token(path: Path) -> str:
    """The token in the file, which is made if it is missing."""
    try:
        if not path.exists():
            with replacing(path, 0o600) as file:
                file.write(secrets.token_urlsafe(32).encode())
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}; mend that first") from None
    token = read_text(path).strip()
    if len(token) < MIN_TOKEN_CHARACTERS:
        raise StorageError(
            f"the token in {path} has under {MIN_TOKEN_CHARACTERS} characters;"
            " delete the file to get a new one"
        )
    return token


class ExpiringSecrets:
    """Random secrets that are valid for a time. Only their hashes are kept, and compared."""

    def __init__(self, seconds: float, now: Callable[[], float]) -> None:
        self._seconds = seconds
        self._now = now
        self._ends: dict[str, float] = {}

    def issue(self) -> str:
        text = secrets.token_urlsafe(24)
        self._ends[hash_of(text)] = self._now() + self._seconds
        if len(self._ends) > MAX_SECRETS:
            del self._ends[next(iter(self._ends))]
        return text

    def holds(self, text: str) -> bool:
        return self._ends.get(hash_of(text), 0) > self._now()

    def spend(self, text: str) -> bool:
        return self._ends.pop(hash_of(text), 0) > self._now()


class Caller(NamedTuple):
    """Who sent a request."""

    role: Role
    # None for the home's own token and for a browser's session, which cannot be revoked.
    token: Token | None = None

    def check(self, needed: Role) -> None:
        if self.role < needed:
            raise ForbiddenError(_REFUSALS[needed])


class Access:
    """Knows the tokens, the browsers that have signed in, and the names of this server."""

    def __init__(self, own_token: str, tokens: Tokens, host: str, config: Config) -> None:
        """`tokens` must be loaded, and `host` is the one listened on."""
        self._own_token = hash_of(own_token)
        self._tokens = tokens
        self._only_loopback = is_loopback(host)
        self._names = {name.lower() for name in (host, *config.http_hosts)}
        # Clients send the same few Hosts, and parsing one costs more than all other checks.
        self.is_own_host = lru_cache(16)(self._is_own_host)
        self.origins = frozenset(config.http_origins)
        self.codes = ExpiringSecrets(CODE_SECONDS, time.time)
        self.sessions = ExpiringSecrets(SESSION_SECONDS, time.time)
        # Set once the server listens.
        self.url = ""

    def sign_in_link(self, url: str | None) -> str:
        """`url` is where a browser reaches this server, if not where it listens."""
        return f"{(url or self.url).rstrip('/')}{SIGN_IN_PATH}?code={self.codes.issue()}"

    def caller(self, bearer: str) -> Caller | None:
        if secrets.compare_digest(hash_of(bearer), self._own_token):
            return Caller(Role.OWNER)
        if (token := self._tokens.find(bearer)) is not None:
            return Caller(Role.READ_ONLY if token.read_only else Role.READ_WRITE, token)
        return Caller(Role.DASHBOARD) if self.sessions.holds(bearer) else None

    async def until_revoked(self, token: Token, work: Awaitable[Result]) -> Result:
        """Cancels the work when the token is revoked, and then raises UnauthorizedError."""
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                with self._tokens.watching(token, lambda: deadline.reschedule(0)):
                    return await work
        except TimeoutError:
            if deadline.expired():
                raise UnauthorizedError(REVOKED) from None
            raise

    def is_revoked(self, caller: Caller) -> bool:
        return caller.token is not None and not self._tokens.holds(caller.token)

    def _is_own_host(self, header: str) -> bool:
        """Refuses DNS rebinding, in which a web page points its own name at this machine."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if "@" in header or "/" in header:
                return False
            if name in self._names or is_loopback(name):
                return True
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return not self._only_loopback
