"""What SSB clients expect of a pub: invites and blobs."""

import contextlib
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from ebt_node.errors import InvalidInputError, NetworkError, NotFoundError, PublishRefusedError
from ebt_node.netproto.ssb.blobs import blob_id, parse_blob_id
from ebt_node.netproto.ssb.invites import parse_code
from ebt_node.node.api.base import whole_number
from ebt_node.node.api.network import Network, check_timeout
from ebt_node.node.api.publishing import Publishing
from ebt_node.node.blobs.blob_store import Shelf, digest_of
from ebt_node.node.blobs.service import Blobs
from ebt_node.node.config import pub_settings
from ebt_node.node.discovery import lan, pubs
from ebt_node.node.discovery.pubs import KnownPub
from ebt_node.node.invites import host, redeem
from ebt_node.node.invites.redeem import Joined
from ebt_node.node.overview.status import Status
from ebt_node.node.parts import Parts
from ebt_node.node.peers import manifest
from ebt_node.node.replication.history import Histories
from ebt_node.node.waiting import Tasks
from ebt_node.storage.blobs.blob_files import BlobFolder, BlobsInMemory
from ebt_node.storage.db import invites
from ebt_node.storage.db.invites import Invite
from ebt_node.storage.files import space
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

DAY_SECONDS = 24 * 3600
DEFAULT_INVITE_DAYS = 30
MAX_INVITE_USES = 1_000_000
MAX_INVITE_DAYS = 36_500
MAX_NOTE_CHARACTERS = 200


class Pub(Network, Publishing):
    async def create_invite(
        self, uses: int = 1, *, days: float | None = DEFAULT_INVITE_DAYS, note: str | None = None
    ) -> str:
        """A code with which `uses` people can make this node follow them. It is a secret.

        It expires after `days`, or never if that is None. `note` is shown only by `invites`.
        """
        address = self._writer.connections.address
        if address is None:
            raise NetworkError(
                'an invite needs a node that listens; open it with listen="HOST:PORT"'
            )
        if whole_number("uses", uses) > MAX_INVITE_USES:
            raise InvalidInputError(f"an invite has at most {MAX_INVITE_USES} uses")
        if days is not None and not (type(days) in (int, float) and 0 < days <= MAX_INVITE_DAYS):
            raise InvalidInputError(f"days must be a number above 0 and up to {MAX_INVITE_DAYS}")
        if note is not None and not (
            isinstance(note, str) and len(note) <= MAX_NOTE_CHARACTERS and note.isprintable()
        ):
            raise InvalidInputError(f"a note is one line of up to {MAX_NOTE_CHARACTERS} characters")
        return await self._host.create(address, uses, days and days * DAY_SECONDS, note)

    async def invites(self) -> list[Invite]:
        """Those given out, oldest first. Their codes are not kept."""
        return await self._parts.store.read(invites.everything)

    async def revoke_invite(self, invite: str) -> None:
        """Close an invite, given its id or its code. Whoever has used it stays followed."""
        is_id = isinstance(invite, str) and invite.strip().startswith("@") and "~" not in invite
        key = ids.parse_feed_id(invite) if is_id else Identity.from_seed(parse_code(invite)[1]).id
        _ = self._writer  # Raises unless the node may write.
        await self._host.revoke(key)

    async def use_invite(self, invite: str) -> Joined:
        """Have a pub follow this node, follow it in turn, and stay connected to it.

        A node whose publishing is held first fetches its own feed from the pub.
        """
        parts, (pub, seed) = self._writer, parse_code(invite)
        await redeem.present(parts, pub, seed)
        await parts.redialler.remember(pub)
        with contextlib.suppress(NetworkError):  # The invite is spent, and the dial is tried again.
            await parts.connections.dial(pub)
            if self.id in parts.safeguard.held:
                await self.caught_up(pub.id)
        try:
            if contents := await redeem.unsaid(parts, pub):
                await self.publish_many(contents)
        except PublishRefusedError:
            await self.request(pub.id)
            return Joined(pub.id, str(pub), following=False)
        return Joined(pub.id, str(pub), following=True)

    async def pubs(self) -> list[KnownPub]:
        """The addresses that the feeds which we fetch give in `pub` messages, nearest first."""
        return await pubs.known_pubs(self._parts)

    async def add_blob(self, data: bytes) -> str:
        """Store a blob, and return its id. Peers fetch it once a message names that id."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise InvalidInputError(f"a blob is bytes, not {type(data).__name__}")
        shelf = self._writable_shelf
        data, largest = bytes(data), shelf.settings.max_blob_bytes
        if len(data) > largest:
            raise InvalidInputError(
                f"the blob is larger than {largest} bytes; make it smaller,"
                " or raise pub.max_blob_bytes here and at your peers"
            )
        digest = await digest_of(data)
        await shelf.put(digest, data)
        return blob_id(digest)

    async def get_blob(self, id: str, *, timeout: float = 30) -> bytes:
        """A blob, checked by its hash. If it is not held, peers are asked for `timeout` seconds."""
        digest, connections = parse_blob_id(id), self._parts.connections
        if timeout != 0:
            check_timeout(timeout)
        data = await self._shelf.read_whole(digest, mend=not self._readonly)
        if data is None and timeout and (connections.peers or connections.bound or self._redial):
            await self._blobs.fetch(digest, timeout)
            data = await self._shelf.read_whole(digest, mend=True)
        if data is None:
            raise NotFoundError(
                f"{blob_id(digest)} is not held; ask again while connected to a peer that has it"
            )
        if not self._readonly:
            await self._shelf.keep([digest])
        return data

    async def remove_blob(self, id: str) -> None:
        """Delete a blob. One that a near feed names is fetched again in time."""
        digest, shelf = parse_blob_id(id), self._writable_shelf
        if await shelf.read(digest, 0, 0) is None:
            raise NotFoundError(f"{blob_id(digest)} is not held, so there is nothing to remove")
        await shelf.remove(digest, on_request=True)

    async def status(self) -> Status:
        status = await super().status()
        more = self._parts.connections.warnings() + self._blobs.warnings()
        return replace(status, warnings=status.warnings + more)

    @property
    def _writable_shelf(self) -> Shelf:
        _ = self._writer  # Raises unless the node may write.
        return self._shelf

    async def _install(self, parts: Parts, stack: AsyncExitStack) -> None:
        await super()._install(parts, stack)
        files = BlobsInMemory() if parts.home is None else BlobFolder(parts.home.blobs)
        folder = None if parts.home is None else parts.home.path
        spare_bytes = partial(space.spare_bytes, folder, parts.config.disk_reserve)
        self._shelf = Shelf(files, pub_settings.of(parts.config), spare_bytes)
        self._blobs = Blobs(parts.ledger, self._shelf)
        stack.push_async_callback(self._blobs.close)
        self._host = await host.Host.open(parts)
        stack.push_async_callback(self._host.close)
        parts.replication.after_level.append(self._blobs.settle)
        parts.connections.services += [
            Histories(parts.ledger, parts.replication).attach,
            self._blobs.attach,
            partial(manifest.attach, parts.identity.id),
        ]

    async def _go_online(self, parts: Parts, stack: AsyncExitStack) -> None:
        await super()._go_online(parts, stack)
        if parts.config.lan:
            await stack.enter_async_context(lan.discovering(parts))
        if self._redial:
            dialler, tasks = pubs.PubDialler(parts, self._shelf.settings), Tasks()
            stack.push_async_callback(tasks.close)
            for _ in range(self._shelf.settings.dial_pubs):
                tasks.spawn(dialler.keep_one_connected())
