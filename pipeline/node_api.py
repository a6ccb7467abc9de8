"""Calls the HTTP API of a node on another host. Only the driver does, so only it has the token."""

import json
import os
import re
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit

from ebt_node import pasted
from ebt_node.errors import EbtError, InvalidInputError, NetworkError
from ebt_node.pipeline.paths import Location, is_http, local_path
from ebt_node.storage.files.text_files import read_text
from ebt_node.web import error_codes, json_codec

TIMEOUT_SECONDS = 60
MAX_ANSWER_BYTES = 64 << 20

_TOKEN = re.compile(r"[\w.~+/=-]+", re.ASCII)
_MAX_TOKEN_CHARACTERS = 4096
_TRY_LATER = (408, 429, 500, 502, 503, 504)


class NodeApi:
    """Raises NetworkError for a failure that may pass, and the node's own error for a refusal."""

    def __init__(self, url: str, token_file: Location) -> None:
        self.url = url
        self._token_file = token_file
        self._token = _read_token(token_file)

    def get(self, path: str, **query: str | int | None) -> Any:
        given = {name: value for name, value in query.items() if value is not None}
        return self._call(f"{path}?{urlencode(given)}", None)

    def post(self, path: str, **fields: object) -> Any:
        return self._call(path, json.dumps(fields).encode())

    def _call(self, target: str, body: bytes | None) -> Any:
        with suppress(InvalidInputError):  # It may be replaced under a running stream.
            self._token = _read_token(self._token_file)
        request = urllib.request.Request(self.url + target, body)
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            try:
                with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                    answer = response.read(MAX_ANSWER_BYTES + 1)
                    if response.length and len(answer) <= MAX_ANSWER_BYTES:
                        raise ConnectionResetError("its answer was cut short")
            except HTTPError as error:
                with error:
                    raise self._refusal(error.code, error.read(MAX_ANSWER_BYTES)) from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise NetworkError(
                f"cannot reach {self.url}: {getattr(cause, 'strerror', None) or cause};"
                " check the URL, and that `serve` runs there"
            ) from None
        try:
            return json_codec.loads(answer)
        except (ValueError, RecursionError):
            raise self.not_a_node() from None

    def not_a_node(self) -> EbtError:
        return InvalidInputError(
            f"{self.url} does not answer as this version of ebt-node does; check the URL, or"
            " upgrade that node"
        )

    def _refusal(self, status: int, body: bytes) -> EbtError:
        if status in _TRY_LATER:
            return NetworkError(f"{self.url} answers with status {status}; try again later")
        try:
            error = json_codec.loads(body)["error"]
            form = error_codes.form(str(error["code"]), f"{self.url} says: {error['message']}")
        except (ValueError, LookupError, TypeError):
            return self.not_a_node()
        return self.not_a_node() if status == 404 else error_codes.from_json(form)


def api_at(node: Location, token_file: Location | None) -> NodeApi | None:
    """None if `node` is a path."""
    if not is_http(node):
        if token_file is not None:
            raise InvalidInputError("a token is for a node's URL, which starts with http")
        return None
    url = _checked_url(os.fspath(node).strip())
    if token_file is None:
        raise InvalidInputError(
            "a node's URL needs --token-file; save what `ebt-node token create` prints there"
        )
    return NodeApi(url, token_file)


def _read_token(file: Location) -> str:
    path = local_path(file)
    if not os.path.lexists(path):  # It may be the token itself, so it is not quoted.
        raise InvalidInputError(
            "there is no such file as --token-file names; save the token in one"
        )
    token = pasted.unwrap(read_text(path, _MAX_TOKEN_CHARACTERS))
    if not _TOKEN.fullmatch(token):
        raise InvalidInputError(f"{path} is not a token; save one in it, alone")
    return token


def _checked_url(url: str) -> str:
    """It is not quoted in an error, since a token may have been put in it."""
    try:
        parts = urlsplit(url)
        is_sound = parts.hostname and parts.port != 0 and url.isascii() and " " not in url
    except ValueError:
        is_sound = False
    if not is_sound or "@" in parts.netloc or parts.query or parts.fragment:
        raise InvalidInputError(
            "a node's URL is http://HOST:PORT, or that of a proxy; give the token in --token-file"
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path}".rstrip("/")
