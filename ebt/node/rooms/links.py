"""Follows the links of rooms 2: claims an invite over HTTP, and resolves an alias.

The owner has seen the host of a web link. Every other host is a stranger's word, and must be as
public as whoever named it.

No redirect is followed. A name that had to be public is checked again at each dial.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.interfaces import is_every_interface
from ebt_node.netproto.ssb import room_links
from ebt_node.netproto.ssb.room_address import RoomAddress, SsbAddress, TunnelAddress
from ebt_node.netproto.ssb.room_links import Link
from ebt_node.netproto.ssb.ws_address import DirectAddress, WsAddress
from ebt_node.node.peers.address_filter import AddressFilter, Reach, is_name
from ebt_node.storage.keys import signatures

Named = TypeVar("Named", bound=SsbAddress)


class _Said(NamedTuple):
    fields: Mapping[str, object]
    # The nearest kind of host that these may name.
    nearest: Reach


class RoomLinks:
    """Turns a link into addresses that have passed the address filter."""

    def __init__(
        self, own_id: str, address_filter: AddressFilter, private_hosts: Callable[[], bool]
    ) -> None:
        """With `private_hosts`, the owner lets any link name a host on its own network."""
        self._own_id = own_id
        self._filter = address_filter
        self._private_hosts = private_hosts

    async def claim(self, invite: Link) -> tuple[RoomAddress, ...]:
        """Have the room make this node a member."""
        said = await self._read(invite)
        post_to = room_links.read_text(said.fields, "postTo")
        if (invite.url or "").lower().startswith("https:") and not post_to.startswith("https:"):
            raise NetworkError("the room asks for its invite over plain HTTP, so it was not sent")
        claim = {"id": self._own_id, "invite": room_links.read_text(said.fields, "invite")}
        answer = await self._fetch(post_to, said.nearest, claim)
        return await self._rooms_at(room_links.read_room(answer.fields), answer.nearest)

    async def resolve(self, link: Link) -> tuple[TunnelAddress, ...]:
        said = await self._read(link)
        alias = room_links.read_alias(said.fields)
        if not signatures.verifies(alias.user_key, alias.signature, alias.signed_text):
            raise InvalidInputError(
                f"the alias {alias.name} is not signed by the feed that it names, so it is not used"
            )
        rooms = await self._rooms_at(alias.room, said.nearest)
        return tuple(TunnelAddress(room.place.key, alias.user_key, room) for room in rooms)

    async def vet_invite(self, addresses: Sequence[Named]) -> tuple[Named, ...]:
        """Those of an invite's addresses that pass. Raises if none does.

        The owner has chosen to use the invite, and private networks have invites too. So it may
        name near hosts, though none that is never dialled, and no path on a near web server.
        """
        passed, failures = [], []
        for address in addresses:
            place = _place_of(address)
            has_path = isinstance(place, WsAddress) and place.url.path
            try:
                if place is not None and not is_every_interface(place.host):
                    await self._filter.passing(
                        [place], self._nearest("") if has_path else Reach.MACHINE
                    )
                passed.append(address)
            except NetworkError as error:
                failures.append(error)
        if not passed:
            raise failures[0]
        return tuple(passed)

    async def _read(self, link: Link) -> _Said:
        if link.url is not None:
            return await self._fetch(link.url, Reach.MACHINE)
        return _Said(link.fields, self._nearest(speaker=""))

    async def _fetch(self, url: str, nearest: Reach, body: object = None) -> _Said:
        from ebt_node.netproto.ssb import room_http  # aiohttp is slow to load.

        checked = room_http.parse_url(url)
        hosts = await self._filter.look_up(checked.raw_host or "", nearest)
        fields = await room_http.exchange(checked, hosts, body)
        return _Said(fields, max(nearest, *map(self._nearest, hosts)))

    def _nearest(self, speaker: str) -> Reach:
        return Reach.MACHINE if self._private_hosts() else self._filter.standing(speaker)

    async def _rooms_at(
        self, places: Sequence[DirectAddress], nearest: Reach
    ) -> tuple[RoomAddress, ...]:
        passed = await self._filter.passing(places, nearest)
        is_public = nearest is Reach.PUBLIC
        return tuple(RoomAddress(one, is_public and is_name(one.host)) for one in passed)


def _place_of(address: SsbAddress) -> DirectAddress | None:
    """The host that is dialled for it. None for a tunnel through a room that the node knows."""
    outer = address.room if isinstance(address, TunnelAddress) else address
    return outer.place if isinstance(outer, RoomAddress) else outer
