"""Who may use the HTTP API: the token's holder, or a browser that has signed in."""

import ipaddress
import secrets
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlsplit

from ebt_node.errors import StorageError
from ebt_node.netproto.interfaces import is_loopback
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.files.text_files import read_text

MIN_TOKEN_CHARACTERS = 16
CODE_SECONDS = 10 * 60
SESSION_SECONDS = 7 * 24 * 3600
# The most sign-in codes, and the most sessions. Past it, the oldest expires.
MAX_SECRETS = 256
SIGN_IN_PATH = "/signin"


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
        self._ends: dict[bytes, float] = {}

    def issue(self) -> str:
        text = secrets.token_urlsafe(24)
        self._ends[_digest(text)] = self._now() + self._seconds
        if len(self._ends) > MAX_SECRETS:
            del self._ends[next(iter(self._ends))]
        return text

    def holds(self, text: str) -> bool:
        return self._ends.get(_digest(text), 0) > self._now()

    def spend(self, text: str) -> bool:
        return self._ends.pop(_digest(text), 0) > self._now()


class Access:
    """Knows the token, the browsers that have signed in, and the names of this server."""

    def __init__(
        self, token: str, host: str, names: Iterable[str], now: Callable[[], float] = time.time
    ) -> None:
        """`host` is the one listened on, and `names` are more by which it may be reached."""
        self._token = _digest(token)
        self._only_loopback = is_loopback(host)
        self._names = {name.lower() for name in (host, *names)}
        self.codes = ExpiringSecrets(CODE_SECONDS, now)
        self.sessions = ExpiringSecrets(SESSION_SECONDS, now)
        # Set once the server listens.
        self.url = ""

    def sign_in_link(self) -> str:
        return f"{self.url}{SIGN_IN_PATH}?code={self.codes.issue()}"

    def is_token(self, text: str) -> bool:
        return secrets.compare_digest(_digest(text), self._token)

    def is_own_host(self, header: str) -> bool:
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


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()
