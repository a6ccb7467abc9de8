"""How large a run may be."""

from ebt_node.errors import InvalidInputError

MAX_NODES = 100_000
MAX_SECONDS = 3600  # For any one wait.
MAX_BANDWIDTH = 10**12
MAX_MESSAGES = 1_000_000
MAX_DELIVERIES = 20_000_000
MAX_LINKS = 2_000_000
MAX_NODE_SECONDS = 100_000_000


def check_size(what: str, size: float, limit: int) -> None:
    if size > limit:
        raise InvalidInputError(f"{what} is {size:,.0f} and the limit is {limit:,}; lower one")
