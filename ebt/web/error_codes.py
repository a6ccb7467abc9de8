"""The HTTP status and the JSON form of each error."""

from typing import Any

from ebt_node import errors
from ebt_node.errors import EbtError, GapError

BUG = "the node failed; see its log"
STOPPED = "the node stopped before it was done; look at what it holds, then retry"
OTHER_VERSION = "the running node is of another version; restart `ebt-node serve`"


class UnauthorizedError(EbtError):
    """The request has no token, or one that is wrong or revoked."""


class ForbiddenError(EbtError):
    """This caller may not do that, or not from there."""


class TooManyError(EbtError):
    """As many requests of this kind are open as the server takes."""


# The first that fits counts. A peer's failure is no fault of this server, so it is not a 5xx.
_CODES: dict[type[EbtError], tuple[int, str]] = {
    errors.InvalidInputError: (400, "invalid_input"),
    UnauthorizedError: (401, "unauthorized"),
    ForbiddenError: (403, "forbidden"),
    errors.PrivateLogError: (403, "private_log"),
    errors.NotFoundError: (404, "not_found"),
    errors.PublishRefusedError: (409, "publish_refused"),
    errors.NetworkError: (424, "network"),
    TooManyError: (429, "too_many"),
    errors.StorageError: (507, "storage"),
    EbtError: (409, "failed"),
}


def status_and_code(error: EbtError) -> tuple[int, str]:
    return next(found for kind, found in _CODES.items() if isinstance(error, kind))


def form(code: str, message: str) -> dict[str, dict[str, Any]]:
    return {"error": {"code": code, "message": message}}


def to_json(error: EbtError, *, with_class: bool = False) -> dict[str, dict[str, Any]]:
    """`with_class` adds what `from_json` needs to raise the very same error."""
    found = form(status_and_code(error)[1], str(error))
    if with_class:
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        arguments = error.args if public is GapError else [str(error)]
        found["error"] |= {"class": public.__name__, "arguments": arguments}
    return found


def from_json(found: dict[str, dict[str, Any]]) -> EbtError:
    error = found["error"]
    kinds = {code: kind for kind, (_, code) in _CODES.items()}
    kind = getattr(errors, error.get("class", ""), kinds.get(error["code"], EbtError))
    return kind(*error.get("arguments", [error["message"]]))
