"""The calls of rooms 1 and 2, and their lists of who attends."""

from collections.abc import Callable

from ebt_node.errors import ProtocolError

# Both kinds of room.
CONNECT = "tunnel.connect"
PING = "tunnel.ping"
# Rooms 1. `ENDPOINTS` gives the whole list at each change.
IS_ROOM = "tunnel.isRoom"
ENDPOINTS = "tunnel.endpoints"
ANNOUNCE = "tunnel.announce"
LEAVE = "tunnel.leave"
# Rooms 2. `ATTENDANTS` gives the whole list, and then each change.
METADATA = "room.metadata"
ATTENDANTS = "room.attendants"
# An ebt-node that has dialled a room says that it will serve nothing on this connection.
ONLY_TUNNELS = "ebtNode.onlyTunnels"

MAX_ATTENDANTS = 100_000


def absent(target: str) -> str:
    """The words with which a room refuses a tunnel to someone who is not there."""
    return f"could not connect to: {target}"


def apply_news(
    attendants: set[str], news: object, is_feed_id: Callable[[object], bool]
) -> set[str]:
    """The attendants after one packet of either list. It may change the set that it is given."""
    match news:
        case list(everyone) | {"type": "state", "ids": list(everyone)}:
            return set(filter(is_feed_id, everyone[:MAX_ATTENDANTS]))
        case {"type": "joined", "id": str(one)}:
            if is_feed_id(one) and len(attendants) < MAX_ATTENDANTS:
                attendants.add(one)
        case {"type": "left", "id": str(one)}:
            attendants.discard(one)
        case dict():  # Some later kind of news.
            pass
        case _:
            raise ProtocolError("the room's list of attendants is malformed")
    return attendants
