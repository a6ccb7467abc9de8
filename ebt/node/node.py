"""The public `Node`. Each method calls a service."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self, cast, overload

from ebt_node.config.audience import Audience
from ebt_node.config.loading import load_config
from ebt_node.config.settings import Config
from ebt_node.errors import EbtError, InvalidInputError, NetworkError, StorageError
from ebt_node.netproto.addresses import parse_addresses, parse_ssb_addresses
from ebt_node.netproto.libp2p import keys
from ebt_node.netproto.libp2p.multiaddr import is_multiaddr
from ebt_node.node import wiring
from ebt_node.node.arguments import (
    FilePath,
    OnProgress,
    check_decryptable,
    check_published,
    check_timeout,
    feed_list,
    path_of,
    true_or_false,
    whole_number,
)
from ebt_node.node.attached_files import Attachable, sources_of
from ebt_node.node.blobs.collector import BlobInfo, Collected
from ebt_node.node.discovery.pubs import KnownPub
from ebt_node.node.feeds.change_reader import Change, PrivateMessage, feed_filter
from ebt_node.node.feeds.forks import Fork
from ebt_node.node.feeds.notices import Notices, OnClosed, OnGap
from ebt_node.node.feeds.publisher import Content
from ebt_node.node.home import index_ids_if_free, open_home, open_home_readonly
from ebt_node.node.invites.codes import InviteCode
from ebt_node.node.invites.host import DEFAULT_INVITE_DAYS
from ebt_node.node.invites.redeem import Joined
from ebt_node.node.logs.listing import LogInfo, list_logs
from ebt_node.node.logs.own_trims import Trimmed
from ebt_node.node.logs.retention import Retained, rule_from
from ebt_node.node.maintenance import archive_export, backups
from ebt_node.node.maintenance.archive_import import ImportResult
from ebt_node.node.maintenance.backups import Backup
from ebt_node.node.maintenance.eviction import Forgotten
from ebt_node.node.maintenance.explain import Explanation
from ebt_node.node.maintenance.migrate import MoveResult
from ebt_node.node.maintenance.restore import Restore, Restored
from ebt_node.node.maintenance.status import PeerInfo, Status
from ebt_node.node.maintenance.verify import Verification, verify_closed
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.pubsub.subscriptions import BUFFER_EVENTS, Subscription, TopicInfo, Validator
from ebt_node.node.replication.catch_up import SyncResult
from ebt_node.node.rooms.attendance import RoomInfo
from ebt_node.node.runtime import Tasks, paced_map
from ebt_node.node.tokens import Token
from ebt_node.node.wiring import Services
from ebt_node.replication.fetching import Progress
from ebt_node.storage.db.store import to_the_end
from ebt_node.storage.feeds import contacts
from ebt_node.storage.feeds.appending import Batch
from ebt_node.storage.files.home import Home
from ebt_node.storage.formats import registry
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity, read_secret
from ebt_node.storage.network.invites import Invite

if TYPE_CHECKING:
    from ebt_node.node.pubsub.service import PubSub


class Node:
    """One peer: an identity, the feeds that it holds, and its connections.

    Use it as `async with Node(home) as node`. docs/reference/library.md describes every method.
    """

    def __init__(
        self,
        home: FilePath | None,
        *,
        listen: str | None = None,
        ws: str | None = None,
        libp2p: str | None = None,
        lan: bool = False,
        room: bool = False,
        external: str | None = None,
        caps: str | None = None,
        hops: int | None = None,
        logs: str | Sequence[str] | None = None,
        connect: str | Sequence[str] | None = None,
        join: str | Sequence[str] | None = None,
        allow: str | Sequence[str] | None = None,
        members_of: str | None = None,
        readers: str | Sequence[str] | None = None,
        router: str | None = None,
        secret: FilePath | None = None,
        readonly: bool = False,
        redial: bool = True,
        wait: float = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`home` is a folder, made if need be by a writer, or None to keep everything in memory.

        The node is reachable only as `listen`, `ws`, `libp2p` and `lan` say, and through the
        rooms that it connects to. With `room` it is one itself. The other settings, and any more in
        `settings`, override those of the home's `config.toml`.

        `secret` is an SSB secret file to restore. A `readonly` node takes no lock, so it can read
        beside a running one. Without `redial`, the node dials nobody by itself. `wait` is how
        many seconds to wait for another process to release the home.
        """
        if readonly and (home is None or secret is not None):
            raise InvalidInputError("a read-only node needs a home, and can restore no secret")
        if home is not None and not (isinstance(home, str | os.PathLike) and os.fspath(home)):
            raise InvalidInputError("the home must be a folder's path, or None for memory")
        self._home = None if home is None else Home.at(home)
        self._reachable_at: dict[str, Any] = {
            "listen": listen,
            "ws": ws,
            "libp2p": libp2p,
            "lan": lan,
            "room": room,
        }
        named = {
            "external": external,
            "caps": caps,
            "hops": hops,
            "logs": logs,
            "connect": connect,
            "join": join,
            "allow": allow,
            "members_of": members_of,
            "readers": readers,
            "router": router,
        }
        given = {name: value for name, value in named.items() if value is not None}
        self._settings = {**(settings or {}), **given, **self._reachable_at}
        self._secret = secret
        self._readonly = readonly
        self._redial = redial and not readonly
        self._wait = wait
        self._only_own = False
        self._on_own_key: Callable[[SsbPeer], object] | None = None
        self._built: Services | None = None
        # What stops the services. It is None unless the node is open.
        self._stack: AsyncExitStack | None = None
        # From the start of opening to the end of closing.
        self._is_in_use = False
        # The long calls, which end when the node closes.
        self._calls = Tasks()

    async def __aenter__(self) -> Self:
        if self._is_in_use:
            raise StorageError("the node is already open")
        self._is_in_use = True
        stack = AsyncExitStack()
        stack.callback(setattr, self, "_is_in_use", False)
        try:
            await self._open(stack)
        except BaseException as error:
            self._built = None
            await _unwind(stack, error)
            raise
        self._stack = stack
        return self

    async def __aexit__(self, *_: object) -> None:
        await close(self)

    @property
    def id(self) -> str:
        """This node's feed id."""
        return self._services.opened.identity.id

    # Publishing.

    async def publish(
        self, content: Content, *, expect: int | None = None, force: bool = False
    ) -> Message:
        """Sign `content` into the main feed. It is on disk when this returns.

        Content that has `recps` is encrypted to those feeds, and to this one.
        `expect` is the sequence that it should get, which makes a retry safe: if that message is
        there already, it is returned. `force` signs even though the feed may be longer elsewhere.
        """
        return (await self._writable.publisher.publish([content], expect, force=force))[0]

    async def publish_many(
        self, contents: Iterable[Content], *, expect: int | None = None, force: bool = False
    ) -> list[Message]:
        """As `publish`, for all the contents in one commit, or none of them."""
        return await self._writable.publisher.publish(contents, expect, force=force)

    async def publish_private(
        self, content: dict[str, Any], to: str | Sequence[str], *, force: bool = False
    ) -> Message:
        """Publish content that only this node and up to six others can read.

        Its readers are those in `to` together with any in the content's `recps`.
        """
        if not isinstance(to, str | list | tuple):
            raise InvalidInputError("`to` must be a feed id, or a list of them")
        recipients = [self._feed_key(feed) for feed in ([to] if isinstance(to, str) else to)]
        return await self._writable.publisher.publish_private(content, recipients, force=force)

    async def append(
        self,
        log: str,
        *values: object,
        attach: Sequence[Attachable] = (),
        public: bool = False,
        expect: int | None = None,
        force: bool = False,
    ) -> Entry:
        """Add the values to a named log as one atomic, signed batch. Returns the last entry.

        A new log is private, unless its first append is `public`. `expect` is the sequence that
        the first value should get, which makes a retry safe. `attach` adds files to the last.
        """
        services = self._writable
        batch = Batch(log, values, true_or_false("public", public), expect, force)
        if not (sources := sources_of(attach)):
            return await services.own_logs.append(batch)
        store_files = partial(services.attachments.stored, sources)
        return await self._calls.run(services.own_logs.append_with(batch, store_files))

    async def share(
        self, log: str, *feeds: str, from_now: bool = False, force: bool = False
    ) -> None:
        """Let those feeds read an own log, from its start or `from_now`. It need not exist yet."""
        readers = await paced_map(self._feed_key, feeds)
        await self._writable.own_logs.share(log, readers, from_now=bool(from_now), force=force)

    async def unshare(self, log: str, *feeds: str, force: bool = False) -> None:
        """Close an own log's later entries to those feeds. They can still read the earlier ones."""
        readers = await paced_map(self._feed_key, feeds)
        await self._writable.own_logs.unshare(log, readers, force=force)

    async def retain(
        self,
        log: str,
        *,
        until_held_by: str | Sequence[str] = (),
        entries: int | None = None,
        days: float | None = None,
        all: bool = False,
    ) -> Retained:
        """Set an own log's standing rule: entries are trimmed once all its conditions allow it.

        Without `until_held_by`, the only copy may go. `all` ends the rule.
        """
        readers = list(map(self._feed_key, feed_list("until_held_by", until_held_by)))
        rule = rule_from(readers, entries, days, keep_all=bool(all))
        return await self._writable.retention.retain(ids.log_key(self.id, log), rule)

    async def trim(
        self, log: str, *, before: int, everywhere: bool = False, force: bool = False
    ) -> Trimmed:
        """Drop the blocks of an own log that lie wholly before a sequence, and free the space.

        It refuses to drop the only copy, unless told to by `force`. With `everywhere`, a signed
        message asks every replica to drop them too, and `force` is as for `publish`.
        """
        everywhere, force = true_or_false("everywhere", everywhere), true_or_false("force", force)
        return await self._writable.own_trims.trim(log, before, everywhere=everywhere, force=force)

    # Choosing what to fetch.

    async def follow(self, feed: str, *, private: bool = False, force: bool = False) -> Message:
        """Fetch the feed, unless it is blocked. A `private` follow is encrypted to this node."""
        compose = partial(contacts.follow, private=private)
        return await self._writable.publisher.change_contact(self._feed_key(feed), compose, force)

    async def unfollow(self, feed: str, *, force: bool = False) -> Message:
        """End a follow. A block of that feed stays."""
        contact = self._feed_key(feed)
        return await self._writable.publisher.change_contact(contact, contacts.unfollow, force)

    async def block(self, feed: str, *, private: bool = False, force: bool = False) -> Message:
        """Stop fetching the feed, refuse its connections, and keep our feed from it.

        A `private` block is encrypted to this node, so relays cannot honour it.
        """
        compose = partial(contacts.block, private=private)
        return await self._writable.publisher.change_contact(self._feed_key(feed), compose, force)

    async def unblock(self, feed: str, *, force: bool = False) -> Message:
        """Lift a block. A feed that was followed before is fetched again."""
        contact = self._feed_key(feed)
        message = await self._writable.publisher.change_contact(contact, contacts.unblock, force)
        self._services.scheduling.lift_kept_block(contact)
        return message

    async def request(
        self, *feeds: str, log: str | None = None, keep: int | None = None, stop: bool = False
    ) -> None:
        """Fetch feeds, or one log of each, with no public follow. It lasts until `stop`.

        With `keep`, only about that many of a log's last entries are fetched and held.
        """
        wanted = await paced_map(partial(self._any_feed_key, log=log), feeds)
        await self._writable.scheduling.request(wanted, keep, stop=stop)
        self._services.receipt_signer.review(wanted)

    # Reading.

    @overload
    def read(
        self,
        feed: str,
        *,
        log: None = None,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
        on_closed: OnClosed | None = None,
    ) -> AsyncIterator[Message]: ...

    @overload
    def read(
        self,
        feed: str,
        *,
        log: str,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
        on_closed: OnClosed | None = None,
    ) -> AsyncIterator[Entry]: ...

    def read(
        self,
        feed: str,
        *,
        log: str | None = None,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
        on_closed: OnClosed | None = None,
    ) -> AsyncIterator[Any]:
        """The messages of a feed, or the entries of one of its logs, from `start` to `end`.

        Both ends are included, and `start` is the lower one also in `reverse`. With `live`, new
        ones follow the stored ones, with no repeat, until the node closes. If `keep` has dropped
        entries that were due, this raises GapError, or passes that to `on_gap` and goes on.

        A private log that has never been shared with this node raises PrivateLogError. A live read
        passes that to `on_closed` and waits, as any read does with closed entries that it passes
        over. By default they are logged as warnings.
        """
        key, reader = self._any_feed_key(feed, log), self._services.reader
        notices = Notices(on_gap, on_closed)
        return reader.read(key, start, end, limit, reverse=reverse, live=live, notices=notices)

    def changes(
        self,
        after: str | None = None,
        *,
        feed: str | None = None,
        log: str | None = None,
        live: bool = False,
        on_gap: OnGap | None = None,
        on_closed: OnClosed | None = None,
    ) -> AsyncIterator[Change]:
        """Every message and entry, once each, in the order that they became held and readable.

        Store a change's `cursor` with what you derive from it, and pass it as `after` to go on.
        `feed` chooses one author, and `log` the logs whose names match a pattern. What was dropped,
        and logs that are not shared with this node, are reported as by a live `read`.
        """
        wanted = feed_filter([] if feed is None else [self._feed_key(feed)], log)
        notices = Notices(on_gap, on_closed)
        return self._services.change_reader.changes(after, wanted, live=live, notices=notices)

    def private_messages(
        self, after: str | None = None, *, live: bool = False
    ) -> AsyncIterator[PrivateMessage]:
        """As `changes`, for the private messages that this node can read."""
        services = self._services
        return services.change_reader.private_messages(services.opened.identity, after, live=live)

    def decrypt(self, message: Message) -> Any | None:
        """The content of a private message, or None if it is not one for this node."""
        check_decryptable(message)
        return box.unseal(self._services.opened.identity, message.content)

    async def get(self, id: str) -> Message:
        """The message with this id. Raises NotFoundError if it is not held."""
        if self._readonly and self._only_own:
            await index_ids_if_free(self._services.opened)
        return await self._services.reader.get(id)

    async def clock(self) -> dict[str, int]:
        """The head of every feed held, and of every log, as `FEED/NAME`."""
        return await self._services.reader.clock()

    async def logs(self, feed: str | None = None) -> list[LogInfo]:
        """The logs held, of one author or of all, with the readers of the own ones."""
        author, services = None if feed is None else self._feed_key(feed), self._services
        identity, store = services.opened.identity, services.opened.store
        return await store.read(list_logs, identity, services.keyring, author)

    async def names(self) -> dict[str, str]:
        """The name that each feed gives itself. It is the author's text: escape it to show it."""
        return await self._services.reader.names()

    # Peers.

    @property
    def address(self) -> str:
        """Where SSB peers and other ebt-nodes can dial this node."""
        if not (addresses := self._services.manager.ssb_addresses()):
            raise NetworkError('this node listens nowhere; open it with listen="HOST:PORT"')
        return addresses[0]

    @property
    def ws_address(self) -> str:
        """Where SSB peers and browsers can dial this node by WebSocket."""
        if not (addresses := self._writable.websocket.addresses()):
            raise NetworkError('this node takes no WebSockets; open it with ws="HOST:PORT"')
        return str(addresses[0])

    @property
    def libp2p_address(self) -> str:
        """The multiaddr at which libp2p peers can dial this node."""
        if not (addresses := self._writable.libp2p.addresses()):
            raise NetworkError('this node takes no libp2p peers; open it with libp2p="HOST:PORT"')
        return str(addresses[0])

    async def connect(self, address: str) -> PeerInfo:
        """Dial a peer, and from then on dial it again whenever the connection is lost.

        A peer that turns out to be a room is attended. An alias at a room will do as an address.
        """
        rooms = self._writable.rooms
        addresses = await self._calls.run(rooms.addresses_of(address, parse_addresses))
        peer = await rooms.connect(addresses)
        return self._services.status.describe(peer)

    async def disconnect(self, peer: str) -> None:
        """Hang up on the peer with this feed id or libp2p peer id, and stop dialling it."""
        await self._writable.dial_scheduler.disconnect(self._peer_ids(peer))

    async def peers(self) -> list[PeerInfo]:
        """The peers that are connected, then those that are being dialled."""
        self._services.status.refuse_if_elsewhere()
        async with wiring.up_to_date(self._services) as services:
            return services.status.peers()

    async def rooms(self) -> list[RoomInfo]:
        """The rooms that this node attends, each with the others who are there."""
        self._services.status.refuse_if_elsewhere()
        return self._services.rooms.attendance.describe()

    async def sync(
        self,
        address: str,
        *,
        timeout: float = 30,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> SyncResult:
        """Replicate both ways until level with a peer. Hangs up, unless it was connected before.

        Fails after `timeout` seconds in which nothing moves, or if a log has a gap.
        """
        check_timeout(timeout)
        services = self._writable
        addresses = await self._calls.run(services.rooms.addresses_of(address, parse_ssb_addresses))
        return await self._calls.run(services.catch_up.sync(addresses, timeout, on_progress))

    async def caught_up(self, peer: str, *, timeout: float = 30) -> None:
        """Wait until this node and a connected peer have nothing more for each other."""
        check_timeout(timeout)
        await self._calls.run(self._writable.catch_up.caught_up(self._feed_key(peer), timeout))

    async def held_by(
        self,
        message: Message | Entry,
        peers: int = 1,
        *,
        by: str | Sequence[str] | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Wait until so many direct peers have said that they stored `message`. Returns their ids.

        With `by`, ask those feeds for receipts of an own log, and wait until each has come.
        """
        check_published(message)
        if timeout is not None:
            check_timeout(timeout)
        feed = self._feed_key(message.author, message.log if isinstance(message, Entry) else None)
        if by is not None:
            readers = list(dict.fromkeys(map(self._feed_key, feed_list("by", by))))
            if peers != 1:
                raise InvalidInputError("give `peers` or `by`, and not both")
            services = self._writable
            await self._calls.run(services.asks.wait(feed, message.sequence, readers, timeout))
            await self._calls.run(services.retention.settle())
            return readers
        count, next_hop = whole_number("peers", peers, 0), self._writable.next_hop
        return await self._calls.run(next_hop.wait(feed, message.sequence, count, timeout))

    def progress(self) -> Progress:
        """Messages held when the present catching up began, held now, and held once it is done."""
        self._services.status.refuse_if_elsewhere()
        return self._services.ebt.fetching.progress()

    async def status(self) -> Status:
        """What the node holds, how far it is with catching up, and what needs its owner."""
        self._services.status.refuse_if_elsewhere()
        async with wiring.up_to_date(self._services) as services:
            return await services.status.status()

    # Topics.

    def subscribe(
        self, topic: str, *, validator: Validator | None = None, buffer: int = BUFFER_EVENTS
    ) -> Subscription:
        """Receive a topic's messages, this node's own included, inside an `async with` block.

        With more than `buffer` events unread, the oldest are dropped, and the next one read says
        how many in `missed`. A `validator`, plain or async, sees each event before it is delivered
        or passed on. It answers True or "accept", False or "reject", or "ignore".
        """
        return self._pubsub.subscribe(topic, validator, buffer)

    async def broadcast(
        self, topic: str, data: bytes | str, *, min_peers: int = 0, timeout: float | None = None
    ) -> int:
        """Sign a message and send it to a topic. Returns how many peers it was sent to.

        It first waits until `min_peers` subscribers are known, for at most `timeout` seconds.
        """
        return await self._pubsub.broadcast(topic, data, min_peers, timeout)

    async def topics(self) -> list[TopicInfo]:
        """The topics that this node subscribes to or relays, with their links."""
        pubsub = self._services.pubsub
        return [] if pubsub is None else pubsub.describe()

    def rate_peer(self, peer: str, score: float) -> None:
        """Set the app's own part of a connected peer's gossipsub score."""
        self._pubsub.rate_peer(self._peer_ids(peer), score)

    # Invites and pubs.

    async def create_invite(
        self,
        uses: int = 1,
        *,
        days: float | None = DEFAULT_INVITE_DAYS,
        note: str | None = None,
        share: str | Sequence[str] = (),
    ) -> InviteCode:
        """A code with which `uses` people can make this node follow them. It is a secret.

        It expires after `days`, or never if that is None. `note` is shown only by `invites`.
        Whoever uses it may read the logs in `share`, and fetches them.
        """
        return await self._writable.invite_host.create(uses, days, note, share)

    async def invites(self) -> list[Invite]:
        """Those given out, oldest first. Their codes are not kept."""
        return await self._services.invite_host.given_out()

    async def revoke_invite(self, invite: str) -> None:
        """Close an invite, given its id or its code. Whoever has used it stays followed."""
        await self._writable.invite_host.revoke(invite)

    async def use_invite(self, invite: str) -> Joined:
        """Have a pub follow this node, follow it in turn, and stay connected to it.

        A private network's code also brings a new node onto that network, for good. A node whose
        publishing is held first fetches its own feed from the pub. A room's invite makes this node
        attend that room.
        """
        load = partial(load_config, self._home.config if self._home else None, self._settings)
        return await self._calls.run(self._writable.invite_redeemer.use(invite, load))

    async def pubs(self) -> list[KnownPub]:
        """The addresses that the feeds which we fetch give in `pub` messages, nearest first."""
        return await self._services.pubs.known()

    # Blobs.

    async def add_blob(self, data: bytes) -> str:
        """Store a blob, and return its id. Peers fetch it once a message names that id."""
        return await self._writable.blobs.add(data)

    async def get_blob(self, id: str, *, timeout: float = 30) -> bytes:
        """A blob or an attachment, checked. Peers are asked for `timeout` seconds if need be."""
        return b"".join([piece async for piece in self.read_blob(id, timeout=timeout)])

    def read_blob(self, id: str, *, timeout: float = 30) -> AsyncIterator[bytes]:
        """As `get_blob`, a few megabytes at a time."""
        if timeout != 0:
            check_timeout(timeout)
        services = self._services
        may_meet_peers = self._redial or services.manager.peers or services.manager.ssb_addresses()
        get = partial(services.blobs.get, timeout=timeout if may_meet_peers else 0)
        return services.attachments.read(id, get)

    async def remove_blob(self, id: str) -> None:
        """Delete a blob. One that is attached, or that a near feed names, is fetched again."""
        await self._writable.attachments.remove(id)

    async def blobs(self) -> list[BlobInfo]:
        """The blobs held, each with its size and the reason why."""
        return await self._services.collector.listing()

    async def gc_blobs(self, *, dry_run: bool = False) -> Collected:
        """Delete the blobs that nothing held names and nobody added by hand, or only count them."""
        return await self._calls.run(self._writable.collector.collect(dry_run=dry_run))

    # Tokens for the HTTP API.

    async def create_token(self, *, read_only: bool = False, note: str | None = None) -> str:
        """One more token for this home's `serve`. It is a secret, and only its hash is kept.

        A `read_only` one reads feeds and logs, private ones included, and changes nothing.
        """
        return await self._writable.tokens.create(bool(read_only), note)

    async def tokens(self) -> list[Token]:
        """Those made and not revoked, oldest first."""
        return await self._services.tokens.given_out()

    async def revoke_token(self, token: str) -> None:
        """End a token, given its id or itself, and every request that is open under it."""
        await self._writable.tokens.revoke(token)

    # Maintenance.

    async def explain(self, feed: str, *, log: str | None = None) -> Explanation:
        """Why a feed, or one of its logs, is or is not arriving, with a reason for each peer."""
        async with wiring.up_to_date(self._services) as services:
            return await services.explainer.explain(self._any_feed_key(feed, log))

    async def forks(self) -> list[Fork]:
        """The feeds and logs whose author has signed two histories, each with the proof."""
        return await self._services.known_forks.proofs()

    async def forget(self, feed: str, *, log: str | None = None) -> Forgotten:
        """Delete a feed with its logs, or one log, and their blobs. It ends any request for it."""
        services, key = self._writable, self._any_feed_key(feed, log)
        gone, freed = await services.collector.after(partial(services.eviction.forget, key), key)
        return replace(gone, blobs=freed.blobs, blob_bytes=freed.bytes)

    async def verify(self, *, repair: bool = False, on_progress: OnProgress = None) -> Verification:
        """Check the file, every checksum, signature, chain, head and index in it, and every blob.

        `repair` drops what is damaged, so that it is fetched again. This works on a node that is
        not open too, and only then can it rebuild a file that SQLite calls corrupt.
        """
        if self._stack is None and self._home is not None and not (repair and self._readonly):
            return await verify_closed(self._home, repair, self._wait, on_progress)
        fsck = (self._writable if repair else self._services).fsck
        return await self._calls.run(fsck.verify(repair, on_progress))

    async def backup(self, file: FilePath, *, on_progress: OnProgress = None) -> Backup:
        """Copy the store, the blobs and the settings to one file, while the node goes on.

        The secret is not in it. It replaces an older backup of this node, and refuses a path that
        holds anything which could not be made again.
        """
        services, path = self._services, path_of(file)
        present = Audience.of(services.present_config())
        return await self._calls.run(
            backups.backup(services.opened, present, services.blob_store, path, on_progress)
        )

    async def restore(
        self, file: FilePath, *, repair: bool = False, on_progress: OnProgress = None
    ) -> Restored:
        """Verify a backup and put it back, before the node is opened. Publishing is held.

        The present store is set aside. With `repair`, the sound part of a damaged backup is taken.
        """
        if self._stack is not None or self._home is None or self._readonly:
            raise StorageError("restore needs a home, and a node that is not open or read-only")
        present = Audience.of(self._load_config())
        restore = Restore(self._home, path_of(file), self._given_secret(), repair, present)
        return await restore.run(self._wait, on_progress)

    async def export_archive(
        self, output: FilePath | IO[bytes], *feeds: str, on_progress: OnProgress = None
    ) -> int:
        """Write feeds with their logs, or all that is held, as NDJSON. Returns how many messages.

        A file appears whole or not at all, and is compressed if its name ends in `.gz`. It
        replaces nothing that could not be made again, such as an archive that holds more.
        """
        services, authors = self._services, [self._feed_key(feed) for feed in feeds]
        target = cast(Path | IO[bytes], output if hasattr(output, "write") else path_of(output))
        present = Audience.of(services.present_config())
        return await self._calls.run(
            archive_export.export(services.opened, present, target, authors, on_progress)
        )

    async def import_archive(
        self,
        source: FilePath | IO[bytes],
        *,
        on_rejected: Callable[[int, str], object] | None = None,
        on_progress: OnProgress = None,
    ) -> ImportResult:
        """Verify and store an archive or an SSB log, in whatever order its messages come.

        Every good message is kept. `on_rejected` gets the line and the cause of each other one.
        `on_progress` gets the records done and their total, which grows as the file is read.
        """
        if not hasattr(source, "read"):
            path_of(source)
        importing = self._writable.new_import(on_rejected, on_progress)
        return await self._calls.run(importing.run(source))

    async def move_in(
        self,
        folder: FilePath,
        *,
        on_problem: Callable[[str], object] | None = None,
        on_progress: OnProgress = None,
    ) -> MoveResult:
        """Copy the feeds and blobs of an `.ssb` folder, whose `secret` this node was opened with.

        All that is sound is kept, and `on_problem` gets a line for each thing that is not.
        Nothing is moved unless the node runs on the network that the folder's `config` names.
        """
        services = self._writable
        move = services.new_migration(services.present_config(), on_problem, on_progress)
        return await self._calls.run(move.run(path_of(folder)))

    # Opening, and what every method shares.

    async def _open(self, stack: AsyncExitStack) -> None:
        config = replace(self._load_config(), **self._reachable_at)
        if self._readonly and self._home is not None:
            opening = open_home_readonly(self._home, wait=self._wait)
        else:
            opening = open_home(self._home, wait=self._wait, secret=self._given_secret())
        opened = await stack.enter_async_context(opening)
        # To keep within a disk budget, a writer must know which feeds are farthest.
        only_own = self._only_own and (self._readonly or not config.disk_budget)
        self._built = await wiring.build(
            opened, config, stack, may_dial=self._redial, only_own=only_own
        )
        if self._on_own_key is not None:
            self._built.manager.on_own_key = self._on_own_key
        if not self._readonly:
            await self._built.start(self._connect_in_file() if self._redial else ())
        self._calls = Tasks()
        stack.push_async_callback(self._calls.close)

    def _load_config(self, **overrides: object) -> Config:
        return load_config(self._home.config if self._home else None, self._settings | overrides)

    def _connect_in_file(self) -> tuple[str, ...]:
        return self._load_config(connect=None).connect if self._home else ()

    def _given_secret(self) -> Identity | None:
        return None if self._secret is None else read_secret(self._secret)

    @property
    def _services(self) -> Services:
        if self._built is None:
            raise StorageError("the node is not open; use it inside `async with Node(...)`")
        return self._built

    @property
    def _writable(self) -> Services:
        """The services, for a call that changes the home or uses the network."""
        if self._readonly:
            raise StorageError("this node was opened read-only; open it without `readonly`")
        if self._built is not None and self._stack is None:
            raise StorageError("the node is closed; use it inside `async with Node(...)`")
        return self._services

    @property
    def _pubsub(self) -> "PubSub":
        pubsub = self._writable.pubsub
        assert pubsub is not None, "a node that is open only to read or to sign has none"
        return pubsub

    def _feed_key(self, feed: str, log: str | None = None) -> str:
        """The key of a feed, or of one of its logs, from what a user wrote."""
        author = self.id if feed == "me" else ids.parse_feed_id(feed)
        return author if log is None else ids.log_key(author, log)

    def _any_feed_key(self, feed: str, log: str | None) -> str:
        """As `_feed_key`, where the key of a feed in an added format will do too."""
        if log is None and feed != "me":
            return registry.parse_feed_key(feed)
        return self._feed_key(feed, log)

    def _peer_ids(self, peer: str) -> list[str]:
        """The ids that a peer may be connected under. A feed id stands for SSB and for libp2p."""
        if is_multiaddr(peer):
            return [parse_addresses(peer)[0].id]
        if keys.resembles_peer_id(peer):
            return [keys.format_peer_id(keys.parse_peer_id(peer))]
        feed = self._feed_key(peer)
        return [feed, keys.format_peer_id(keys.peer_id_from_ed25519(ids.public_key(feed)))]


# For the package's own upper layers. Apps get only the node's methods.


def services_of(node: Node) -> Services:
    return node._services


def load_only_own(node: Node) -> None:
    """Have a node that is yet to open, and that will meet no peer, load no other feed's state."""
    node._only_own = True


def divert_own_key(node: Node, receive: Callable[[SsbPeer], object]) -> None:
    """Have a node that is yet to open hand over each peer that dials in with the node's key."""
    node._on_own_key = receive


async def reload(node: Node, config: Config) -> None:
    """Change whom a running node lets in, and then, since that needs the disk, whom it dials.

    Its certificate is read again too.
    """
    services = node._writable
    await services.live_settings.set_lists(config)
    await services.dial_scheduler.follow_config(config.connect, node._connect_in_file())
    services.websocket.load_certificate()


async def close(node: Node, error: EbtError | None = None) -> None:
    """Close a node. If `error` refused its first job, a home made for that job goes too."""
    stack, node._stack = node._stack, None
    if stack is not None:
        await _unwind(stack, error)


async def _unwind(stack: AsyncExitStack, error: BaseException | None) -> None:
    """No cancellation cuts this short, since a half-closed node would keep its lock."""
    if isinstance(error, EbtError):
        await to_the_end(stack.__aexit__(type(error), error, None))
    else:
        await to_the_end(stack.aclose())
