"""The options of `createHistoryStream`, SSB's way to replicate from before EBT."""

from dataclasses import dataclass
from typing import Any

from ebt_node.errors import RemoteError

METHOD = "createHistoryStream"
# The largest whole number that JSON carries exactly.
UNLIMITED = 2**53 - 1


@dataclass(frozen=True, slots=True)
class HistoryRequest:
    """Which messages of one feed a `createHistoryStream` call asks for."""

    feed: str
    start: int = 1
    limit: int = UNLIMITED
    # Send what is held, and then what arrives.
    old: bool = True
    live: bool = False
    keys: bool = False
    values: bool = True


def encode_request(request: HistoryRequest) -> dict[str, object]:
    """Asks for bare messages, as every replicating peer does."""
    limit = {} if request.limit == UNLIMITED else {"limit": request.limit}
    return {"id": request.feed, "seq": request.start, "live": request.live, "keys": False, **limit}


def decode_request(arguments: list[Any]) -> HistoryRequest:
    options = arguments[0] if arguments else None
    if not isinstance(options, dict) or not isinstance(options.get("id"), str):
        raise RemoteError(f"expected {METHOD}({{id: FEED}})")
    start = _number(options, "sequence", 0) or _number(options, "seq", 0)
    limit = _number(options, "limit", -1)
    return HistoryRequest(
        feed=options["id"],
        start=max(start, 1),
        limit=UNLIMITED if limit < 0 else limit,
        old=options.get("old") is not False,
        live=bool(options.get("live")),
        keys=options.get("keys") is not False,
        values=options.get("values") is not False,
    )


def _number(options: dict[str, Any], name: str, default: int) -> int:
    value = options.get(name)
    if value is None:
        return default
    if type(value) not in (int, float) or value % 1 != 0:
        raise RemoteError(f"the option {name} of {METHOD} must be a whole number")
    return min(int(value), UNLIMITED)
