"""The pubs that `pub` messages name, and the dialling of them if the operator asks for that."""

import asyncio
import ipaddress
import random
from dataclasses import dataclass, replace

from ebt_node.errors import EbtError, InvalidInputError, NetworkError
from ebt_node.netproto import sockets
from ebt_node.netproto.ssb.address import Address, parse_address
from ebt_node.node.config.pub_settings import PubSettings
from ebt_node.node.parts import Parts
from ebt_node.node.waiting import log
from ebt_node.storage.db import mentions
from ebt_node.storage.keys import ids

LOOK_SECONDS = 10.0
# Most pubs that old feeds name are gone, so each failure doubles the rest that an address gets.
FIRST_REST_SECONDS = 30.0
MAX_REST_SECONDS = 6 * 3600.0


@dataclass(frozen=True, slots=True)
class KnownPub:
    id: str
    address: str
    # How many of the feeds that we fetch give this address, and the hops to the nearest of them.
    named_by: int
    hops: int


async def known_pubs(parts: Parts) -> list[KnownPub]:
    """Those named nearest come first, and then those named most."""
    named = await parts.store.read(mentions.pubs)
    holdings, own_id = parts.ledger.ebt.holdings, parts.identity.id
    hops: dict[Address, list[int]] = {}
    for pub in named:
        if (
            pub.author in holdings.wanted
            and pub.id != own_id
            and not holdings.blocks(own_id, pub.id)
        ):
            address = Address(pub.host, pub.port, ids.public_key(pub.id))
            hops.setdefault(address, []).append(holdings.wanted[pub.author])
    pubs = [
        KnownPub(at.id, str(at), len(all_), min(all_)) for at, all_ in hops.items() if _is_sound(at)
    ]
    return sorted(pubs, key=lambda pub: (pub.hops, -pub.named_by, pub.address))


class PubDialler:
    def __init__(self, parts: Parts, settings: PubSettings) -> None:
        self._parts = parts
        self._settings = settings
        self._in_use: set[str] = set()
        # For each address that has been tried: when it may be again, and the rest after that.
        self._rests: dict[str, tuple[float, float]] = {}
        self._choosing = asyncio.Lock()

    async def keep_one_connected(self) -> None:
        ledger = self._parts.ledger
        while True:
            pub = await self._choose()
            started = ledger.now()
            try:
                peer = await self._parts.connections.dial(await self._vetted(pub.address))
                await peer.connection.wait_closed()
            except EbtError as error:
                log.debug("the pub %s is not reached: %s", pub.id, error)
            finally:
                self._in_use.discard(pub.id)
            _, rest = self._rests.get(pub.address, (0, FIRST_REST_SECONDS))
            if ledger.now() - started > 2 * FIRST_REST_SECONDS:
                rest = FIRST_REST_SECONDS
            again = ledger.now() + rest * random.uniform(0.75, 1.25)
            self._rests[pub.address] = again, min(2 * rest, MAX_REST_SECONDS)

    async def _choose(self) -> KnownPub:
        parts = self._parts
        async with self._choosing:
            while True:
                for pub in await known_pubs(parts):
                    rested = self._rests.get(pub.address, (0, 0))[0] <= parts.ledger.now()
                    if rested and pub.id not in self._in_use and parts.redialler.may_seek(pub.id):
                        self._in_use.add(pub.id)
                        return pub
                await asyncio.sleep(LOOK_SECONDS)

    async def _vetted(self, text: str) -> Address:
        """A feed must not steer us into the operator's own network. What is checked is dialled."""
        address = parse_address(text)
        if self._settings.private_pubs:
            return address
        try:
            found = await sockets.look_up(address.host, address.port)
        except (OSError, UnicodeError):
            raise NetworkError("its host is unknown") from None
        for host in filter(is_public, (place[0] for _, place in found)):
            return replace(address, host=host)
        raise NetworkError("its address is not a public one; set pub.private_pubs to allow that")


def is_public(host: str) -> bool:
    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_global and not address.is_multicast


def _is_sound(address: Address) -> bool:
    """The host is an author's text, and may be one that we cannot dial."""
    try:
        return parse_address(str(address)) == address and not sockets.is_onion(address.host)
    except InvalidInputError:
        return False
