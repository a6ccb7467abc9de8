"""How a node starts. This is the one file that knows every service.

Each service is built from those before it, and is given only what it uses. They stop in the reverse
order. What an earlier service must learn from a later one, it learns by an event.

`build` lists the stages, `Services._subscribe` says who hears of each event, and `Services.start`
goes online.
"""

import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ebt_node.config import audience
from ebt_node.config.settings import Config
from ebt_node.netproto.addresses import is_only_room, parse_addresses
from ebt_node.netproto.libp2p.limits import TransportLimits as Libp2pLimits
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.node.blobs.attachments import Attachments
from ebt_node.node.blobs.collector import Collector
from ebt_node.node.blobs.service import BlobAdded, Blobs
from ebt_node.node.discovery.lan import LanDiscovery
from ebt_node.node.discovery.pubs import PubDirectory
from ebt_node.node.events import EventBus
from ebt_node.node.feeds.change_reader import ChangeReader
from ebt_node.node.feeds.events import (
    AttachmentArrived,
    AuthorsReviewed,
    Committed,
    ContactsChanged,
    Dropped,
    Evicted,
    Forked,
    MembersChanged,
    Stored,
    Stranded,
)
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.feeds.forks import KnownForks
from ebt_node.node.feeds.holds import Holds
from ebt_node.node.feeds.known_receipts import (
    Asked,
    KnownReceipts,
    ReceiptsCounted,
    ReceiptsStored,
    load_book,
)
from ebt_node.node.feeds.missing_past import MissingPast
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.feeds.reader import Reader
from ebt_node.node.feeds.recent import RecentRuns
from ebt_node.node.feeds.witnesses import Witnesses
from ebt_node.node.home import OpenHome
from ebt_node.node.invites.host import InviteHost
from ebt_node.node.invites.redeem import InviteRedeemer
from ebt_node.node.invites.settling import Settling
from ebt_node.node.live_settings import LiveSettings
from ebt_node.node.logs.asks import Asks
from ebt_node.node.logs.delivered import Delivered
from ebt_node.node.logs.grant_index import GrantIndex
from ebt_node.node.logs.own_logs import OwnLogs
from ebt_node.node.logs.own_trims import OwnTrims
from ebt_node.node.logs.receipt_reports import ReceiptReports
from ebt_node.node.logs.receipt_signer import ReceiptSigner
from ebt_node.node.logs.replica_trims import ReplicaTrims, TrimPolicy
from ebt_node.node.logs.retention import Retention
from ebt_node.node.logs.trimmer import Trimmer
from ebt_node.node.maintenance.archive_import import Import, NewImport
from ebt_node.node.maintenance.eviction import Eviction
from ebt_node.node.maintenance.explain import Explainer
from ebt_node.node.maintenance.explain_peers import PeerExplainer
from ebt_node.node.maintenance.members import MemberReports
from ebt_node.node.maintenance.migrate import Migration
from ebt_node.node.maintenance.status import HasWarnings, StatusReporter
from ebt_node.node.maintenance.verify import Fsck
from ebt_node.node.peers import transport
from ebt_node.node.peers.address_book import AddressBook, AddressBookChanged
from ebt_node.node.peers.address_filter import AddressFilter
from ebt_node.node.peers.dial_scheduler import DialScheduler
from ebt_node.node.peers.gater import AccessRules, AllowListChanged, Invitations
from ebt_node.node.peers.libp2p import Libp2pConnected, Libp2pTransport
from ebt_node.node.peers.manager import ConnectionManager, GuestArrived, StrangerArrived
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.node.peers.ssb import (
    CarrierConnected,
    CarrierDisconnected,
    SsbConnected,
    SsbDisconnected,
    Upgrader,
)
from ebt_node.node.peers.tcp import TcpTransport
from ebt_node.node.peers.websocket import WebSocketTransport
from ebt_node.node.replication.backfill import Backfiller
from ebt_node.node.replication.catch_up import CatchUp
from ebt_node.node.replication.clocks import PeerClocks
from ebt_node.node.replication.copies import Copies
from ebt_node.node.replication.disk_space import DiskSpace
from ebt_node.node.replication.driver import EbtDriver, OwnFeedsClaimed, TailsDue
from ebt_node.node.replication.ebt_session import FeedServed
from ebt_node.node.replication.ebt_streams import EbtStreams
from ebt_node.node.replication.fork_detection import ForkDetector
from ebt_node.node.replication.history import HistoryStreams
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.level_check import LevelCheck
from ebt_node.node.replication.next_hop import NextHop
from ebt_node.node.replication.receipt_role import ReceiptRole, RoleChanged
from ebt_node.node.replication.receipt_streams import ReceiptStreams
from ebt_node.node.replication.restarts import Restarts
from ebt_node.node.replication.scheduler_driver import SchedulerDriver, load_scheduler
from ebt_node.node.replication.sessions import SessionOpened, Sessions
from ebt_node.node.replication.tail_requests import TailRequests
from ebt_node.node.rooms.feedless import FoundFeedless
from ebt_node.node.rooms.service import Rooms
from ebt_node.node.runtime import Tasks
from ebt_node.node.tokens import Tokens
from ebt_node.replication.core import Ebt
from ebt_node.replication.heads import Heads
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.replication.scheduler import Scope
from ebt_node.replication.state import EbtState
from ebt_node.storage.blobs.blob_files import BlobFolder, BlobsInMemory
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db import database
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import forks, indexes, publish_locks, reading
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.retention import rules
from ebt_node.storage.feeds.watermark import Watermark
from ebt_node.storage.files import space
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers
from ebt_node.storage.network import invites

if TYPE_CHECKING:
    from ebt_node.config.pubsub_settings import TopicSettings
    from ebt_node.node.pubsub.service import PubSub

# How long a restored node waits for its own feed from a pub whose invite it redeems.
INVITE_SYNC_SECONDS = 30.0

State = TypeVar("State")


async def build(
    opened: OpenHome,
    config: Config,
    stack: AsyncExitStack,
    *,
    may_dial: bool = False,
    only_own: bool = False,
) -> "Services":
    """Build every service, and put what stops each on `stack`. Nothing listens or dials yet.

    With `only_own`, they are fit only to read the store and to sign. That is all that most commands
    need, and it takes the same time however many feeds the home holds.
    """
    services = Services(opened, config, stack, may_dial=may_dial, only_own=only_own)
    await services._add_disk()
    await services._add_machine()
    await services._add_feeds()
    services._add_replication()  # Before the peers, to stop after them and store all they sent.
    await services._add_peers()
    services._add_blobs()
    await services._add_receipts()
    services._add_sync()
    services._add_rooms()
    services._add_invites()
    services._add_maintenance()
    services._add_topics()  # They stop first, to say goodbye over connections that are still open.
    services._add_reports()
    services._subscribe()
    return services


class Services:
    """What `Node`, the web layer and tests call. `build` makes it, and no service is given it."""

    def __init__(
        self,
        opened: OpenHome,
        config: Config,
        stack: AsyncExitStack,
        *,
        may_dial: bool,
        only_own: bool,
    ) -> None:
        self.opened = opened
        # As it was when the node opened.
        self.config = config
        # Nothing is loaded of others' feeds, nor of the own ones if the node is read-only.
        self.only_own = only_own
        self._may_meet_peers = opened.store.writable and not only_own
        self._may_dial = may_dial
        self._stack = stack
        self._events = EventBus()

    def present_config(self) -> Config:
        """As it is now, since a reload or an invite can change a running node's."""
        return self.live_settings.config

    async def missing_past_of(self, log: str) -> list[str]:
        """All is loaded for this only if the store shows that the log lacks its first entries."""
        if not self.only_own:
            return await self.missing_past.of_log(log)
        if not await self.opened.store.read(self.missing_past.is_possible, log):
            return []
        async with AsyncExitStack() as stack:
            return await (await build(self.opened, self.config, stack)).missing_past.of_log(log)

    # Building, in the order that `build` calls these.

    async def _add_disk(self) -> None:
        """One committer writes the store, and a pool of threads checks signatures for it."""
        home, store, own_id = self.opened.home, self.opened.store, self.opened.identity.id
        # What the store looked like before any service had read it.
        self.data_version = await store.read(database.data_version)
        self._verifiers = Verifiers()
        self._stack.callback(self._verifiers.shutdown, cancel_futures=True)
        heads: dict[str, int] = await self._load(
            partial(publish_locks.own_heads, own_id=own_id), {}
        )
        mark_file = home.watermark if home and store.writable else None
        self._watermark = Watermark(mark_file, own_id, heads)
        self._stack.callback(self._watermark.close)
        self.committer = Committer(store, on_commit=partial(self._events.emit, Committed()))
        self._stack.push_async_callback(self.committer.close)
        reserve = self.config.disk_reserve
        self._spare_bytes = partial(space.spare_bytes, home.path if home else None, reserve)

    async def _add_machine(self) -> None:
        """The EBT machine, with what it holds, and the scheduler that tells it what to fetch."""
        identity, store, config = self.opened.identity, self.opened.store, self.config
        committer, emit = self.committer, self._events.emit
        heads = partial(reading.heads_of, author=identity.id) if self.only_own else _all_heads
        ebt = Ebt(identity.id, await self._load(heads, {}), config.replication, ids.author_of)
        scope, members_of = Scope(config.hops, config.logs), config.members_feed(identity.id)
        self._scheduler, contacts = await load_scheduler(
            store, committer, identity, ebt, scope, members_of, only_own=self.only_own
        )
        self.ebt: EbtState = ebt
        self.graph = self._scheduler.graph
        self.driver = EbtDriver(ebt, emit)
        self._stack.callback(self.driver.close)
        self.scheduling = SchedulerDriver(self.driver, self._scheduler, contacts, committer, emit)
        self._stack.callback(self.scheduling.close)

    async def _add_feeds(self) -> None:
        """Reading feeds, signing our own once the fork guard allows it, and trimming logs."""
        identity, store, config = self.opened.identity, self.opened.store, self.config
        committer, holdings, emit = self.committer, self.ebt.holdings, self._events.emit
        self._recent = RecentRuns()
        self.keyring = keyring = Keyring(identity)
        self._grant_index = GrantIndex(keyring, committer, holdings)
        self._honours = TrimPolicy(holdings, config.honour_trims).honours
        self.missing_past = MissingPast(store, holdings, keyring, self._honours)
        self.reader = Reader(
            store, committer, holdings.heads, self._recent, keyring, self.missing_past
        )
        self._stack.callback(self.reader.close)
        self.change_reader = ChangeReader(store, keyring)
        self._stack.callback(self.change_reader.close)

        self.known_forks = KnownForks(store, emit, await self._load(forks.splits, {}))
        self._address_book = await AddressBook.load(store, committer, emit)
        pubs = await store.read(indexes.pubs_named_by, identity.id)
        self._chosen = _chosen_peers(config, self._address_book)
        self._witnesses = Witnesses(identity.id, self._chosen, pubs)
        self.guard = ForkGuard(
            self.ebt,
            self.driver.ask_again,
            self.driver.changed,
            self._witnesses,
            self.known_forks.sequences,
            Holds(committer, await self._load(publish_locks.load, {})),
            self._watermark,
        )
        self._stack.callback(self.guard.close)
        self.publisher = Publisher(identity, committer, self.guard, emit)
        self.own_logs = OwnLogs(identity, store, committer, self.publisher, config.readers)

        # The collector comes later, and a trim must wait for it, so no event will do.
        self.trimmer = Trimmer(store, committer, emit, lambda: self.collector.sweep())
        self.replica_trims = ReplicaTrims(identity.id, store, self.trimmer, self._honours)
        self._stack.push_async_callback(self.replica_trims.close)

    def _add_replication(self) -> None:
        """A session with each peer, and the way from it to the disk."""
        store, committer, emit = self.opened.store, self.committer, self._events.emit
        driver, verifiers, honours = self.driver, self._verifiers, self._honours
        self._fork_detector = detector = ForkDetector(
            driver, self.known_forks.sequences, store, committer, verifiers, emit
        )
        self._delivered_entries = Delivered(
            store,
            self.keyring,
            self.trimmer,
            lambda size: self._spare_bytes() < size,
            for_blobs=False,
        )
        disk = DiskSpace(store, self._spare_bytes, self._delivered_entries.free_space)
        self._ingest = ingest = Ingest(
            driver, self.scheduling, detector, verifiers, committer, disk, honours, emit
        )
        self._stack.push_async_callback(ingest.close)
        clocks = PeerClocks(store, committer, self.ebt)
        self._stack.push_async_callback(clocks.close)
        self._sessions = sessions = Sessions(driver, clocks, emit)
        self._histories = HistoryStreams(driver, sessions, ingest, store, self.reader)
        self._ebt_streams = EbtStreams(
            driver, sessions, ingest, store, self._recent, emit, fallback=self._histories.fetch
        )

        self._backfiller = Backfiller(driver, ingest, detector, store, verifiers, honours)
        is_trusted = self._witnesses.is_trusted
        restarts = Restarts(
            driver, detector, store, committer, honours, self.keyring, is_trusted, emit
        )
        self._tail_requests = TailRequests(driver, sessions, self._backfiller, restarts)

        self.next_hop = NextHop(driver, sessions, detector, store, committer)
        copies = Copies(driver, sessions, detector, store, committer)
        identity = self.opened.identity
        self.own_trims = OwnTrims(identity, store, self.publisher, self.trimmer, copies.of)

    async def _add_peers(self) -> None:
        """The gater, the transports, the one table of connections, and when to dial."""
        home, identity, config = self.opened.home, self.opened.identity, self.config
        book, emit = self._address_book, self._events.emit
        self._topics = topics = _topic_settings(config) if self._may_meet_peers else None
        self._invitations = Invitations(
            await self._load(invites.keys, set()), await self._load(invites.invited, set())
        )
        direct = [addresses[0].id for addresses in topics.direct] if topics else []
        self.gater = gater = AccessRules(
            self.ebt.holdings,
            self.graph,
            self._invitations,
            config.allow,
            [*self._chosen, *direct],
            emit,
            is_private=config.on_private_network,
            is_room=config.room,
        )

        self._upgrader = upgrader = Upgrader(
            identity, parse_caps(config.caps), config.limits, gater
        )
        self.tcp = TcpTransport(upgrader, config.listen, config.external)
        self.websocket = WebSocketTransport(upgrader, config, home.path if home else None)
        limits = topics.table.libp2p if topics else Libp2pLimits()
        self.libp2p = Libp2pTransport(identity, gater, limits, config.libp2p, config.external)
        others = [make(upgrader) for make in transport.REGISTERED]
        self.manager = ConnectionManager(
            identity.id,
            [self.tcp, self.websocket, self.libp2p, *others],
            gater,
            config.limits,
            emit,
        )
        self._stack.push_async_callback(self.manager.close)

        dial_private = topics is not None and topics.table.dial_private
        self._address_filter = AddressFilter(dial_private=dial_private)
        self.dial_scheduler = DialScheduler(identity.id, self.manager, book, self._address_filter)
        self._stack.push_async_callback(self.dial_scheduler.close)
        self.pubs = PubDirectory(self.opened.store, self.ebt.holdings, config.pub)
        self.live_settings = LiveSettings(
            config, upgrader, gater, self.manager, self.scheduling, self.pubs
        )

    def _add_blobs(self) -> None:
        home, identity, store = self.opened.home, self.opened.identity, self.opened.store
        pub, keyring, emit = self.config.pub, self.keyring, self._events.emit
        self.blob_store = blob_store = BlobStore(
            BlobFolder(home.blobs) if home else BlobsInMemory(),
            pub.max_blob_bytes,
            pub.blob_budget,
            self._spare_bytes,
            on_added=lambda digest: emit(BlobAdded(digest)),
        )
        self._delivered_blobs = delivered = Delivered(
            store, keyring, self.trimmer, blob_store.shortage, for_blobs=True
        )
        committer, holdings = self.committer, self.ebt.holdings
        self.blobs = Blobs(
            blob_store, pub, store, committer, holdings, self.graph, delivered.free_space
        )
        self._stack.push_async_callback(self.blobs.close)
        self.collector: Collector = Collector(
            blob_store, store, committer, identity, keyring, self.blobs.on_unattached
        )
        self._stack.push_async_callback(self.collector.close)
        self.attachments = Attachments(self.blobs, blob_store, self.collector, store, keyring, emit)
        self._stack.push_async_callback(self.attachments.close)

    async def _add_receipts(self) -> None:
        """Asking for receipts, signing and carrying them, and the rules that wait for them."""
        identity, store, budget = self.opened.identity, self.opened.store, self.config.disk_budget
        committer, keyring, holdings = self.committer, self.keyring, self.ebt.holdings
        emit = self._events.emit
        book = await store.read(load_book) if self._may_meet_peers else ReceiptBook({})
        self.known_receipts = known = KnownReceipts(identity.id, book, committer, emit)
        self._reports = reports = ReceiptReports(identity, keyring, budget, self.config.readers)
        self.asks = Asks(identity, book, self.publisher, store, reports)
        self.retention = Retention(
            reports, await self._load(rules, {}), self.asks, self.trimmer, store, committer
        )
        self._stack.push_async_callback(self.retention.close)
        self.receipt_signer = signer = ReceiptSigner(
            identity, known, keyring, holdings, store, self.blob_store, budget
        )
        self._stack.push_async_callback(signer.close)
        self.receipt_role = role = ReceiptRole(known, keyring, holdings, store, committer, emit)
        self._stack.push_async_callback(role.close)
        self.receipt_exchange = ReceiptExchange(self.ebt, book, relays=False)
        settlers = known.settle, role.settle, signer.settle, self.retention.settle
        self._receipt_streams = ReceiptStreams(
            self.receipt_exchange, known, self.driver, self._verifiers, settlers
        )

    def _add_sync(self) -> None:
        """It waits for feeds, then for trims, blobs and receipts."""
        self.catch_up = CatchUp(
            self.manager,
            self.driver,
            self._sessions,
            LevelCheck(self.driver, self._fork_detector),
            self.guard,
            self.missing_past,
            self.replica_trims.settle,
            self.blobs.settle,
            self._receipt_streams.settle,
        )

    def _add_rooms(self) -> None:
        self.rooms = Rooms(
            self._upgrader,
            self.manager,
            self.dial_scheduler,
            self._address_book,
            self._address_filter,
            self.gater,
            self.ebt.holdings,
            self.present_config,
            self._events.emit,
            may_dial=self._may_dial,
        )
        self._stack.push_async_callback(self.rooms.close)
        self.manager.add_transport(self.rooms.transport)

    def _add_invites(self) -> None:
        """Giving them out, and redeeming those of others."""
        tcp, websocket, tunnels = self.tcp, self.websocket, self.rooms.transport
        self.invite_host = InviteHost(
            self.opened.identity,
            self.opened.store,
            self.committer,
            self.publisher,
            self.ebt.holdings,
            self.graph,
            self._invitations,
            self.manager,
            lambda: [*tcp.addresses()[:1], *websocket.addresses()[:1], *tunnels.addresses()],
            self.present_config,
        )
        self._stack.push_async_callback(self.invite_host.close)
        adopt = self.live_settings.set_network
        self.invite_redeemer = InviteRedeemer(
            self.opened.identity.id,
            self.opened.store,
            self.publisher,
            self.guard,
            self.graph,
            self.manager,
            self.dial_scheduler,
            Settling(self.opened, self.graph, self.manager, self.present_config, adopt),
            catch_up_with=partial(self.catch_up.caught_up, timeout=INVITE_SYNC_SECONDS),
            request=lambda feeds: self.scheduling.request(feeds, None, stop=False),
            join_room=self.rooms.join,
            vet=self.rooms.links.vet_invite,
        )

    def _add_maintenance(self) -> None:
        opened, committer, guard, emit = self.opened, self.committer, self.guard, self._events.emit
        budget, until_chosen = self.config.disk_budget, self.scheduling.settle
        self.eviction = Eviction(
            budget, opened.store, committer, self.ebt.holdings, until_chosen, emit
        )
        self._stack.push_async_callback(self.eviction.close)
        self.fsck = Fsck(opened, committer, guard, self.blob_store, emit)
        own_id, settle_trims = opened.identity.id, self.replica_trims.settle
        self.new_import: NewImport = partial(
            Import, own_id, committer, self._verifiers, guard, self._honours, settle_trims, emit
        )
        self.new_migration = partial(Migration, opened, guard, self.blob_store, self.new_import)
        folder = opened.home.tokens if opened.home else None
        self.tokens = Tokens(folder, is_writer=opened.store.writable)

    def _add_topics(self) -> None:
        # None in a node that can meet no peer.
        self.pubsub: PubSub | None = None
        if self._topics is None:
            return
        from ebt_node.node.pubsub import service

        self.pubsub = service.PubSub(
            self.opened.identity,
            self._topics,
            self.ebt.holdings,
            self._verifiers,
            self.manager,
            self.dial_scheduler,
            self._address_filter,
            own_address=lambda: None if self.tcp.announced is None else str(self.tcp.announced),
            may_dial=self._may_dial,
        )
        self._stack.push_async_callback(self.pubsub.close)

    def _add_reports(self) -> None:
        """The members, `explain`, and `status`, which gathers the warnings of the others."""
        store, forked_at = self.opened.store, self.known_forks.sequences
        silent_seconds = self.config.silent_minutes * 60
        self.members = MemberReports(
            store, self.ebt, self.manager, self.receipt_exchange, forked_at, silent_seconds
        )
        self.explainer = Explainer(
            self.opened,
            self.committer,
            self.ebt,
            self._scheduler,
            forked_at,
            self.guard,
            PeerExplainer(store, self.ebt, self.manager),
            self.members,
            self.keyring,
            self.missing_past,
            self._reports.notes,
        )
        warners: list[HasWarnings] = [self.guard, self._ingest, self.scheduling, self.gater]
        warners += [self.manager, self.tcp, self.libp2p, self.blobs]
        warners += [self.rooms.attendance, self.pubsub] if self.pubsub else []
        self.status = StatusReporter(
            self.opened,
            self.ebt,
            self.manager,
            self._address_book,
            self.dial_scheduler.errors,
            warners,
            self._reports.warnings,
            self.missing_past,
        )

    async def _load(self, query: Callable[[sqlite3.Connection], State], empty: State) -> State:
        """For what a node needs in order to sign, and a command that only reads can do without."""
        store = self.opened.store
        return empty if self.only_own and not store.writable else await store.read(query)

    def _subscribe(self) -> None:
        """Who hears of each event, in order."""
        on, guard, rooms, blobs = self._events.on, self.guard, self.rooms, self.blobs
        role, signer, receipt_streams = (
            self.receipt_role,
            self.receipt_signer,
            self._receipt_streams,
        )

        # Feeds. The guard and the readers need the scheduler's blocks in force and heads known.
        on(
            Stored,
            self._recent.on_stored,
            self.scheduling.on_stored,
            self.known_forks.on_stored,
            guard.on_stored,
            self.reader.on_stored,
            self.change_reader.on_stored,
            self.catch_up.on_stored,
            blobs.on_stored,
            self.collector.on_stored,
            self.eviction.on_stored,
            self.replica_trims.on_stored,
            self._grant_index.on_stored,
            self.pubs.on_stored,
            self.known_receipts.on_stored,
            role.on_stored,
            signer.on_stored,
            self.retention.on_stored,
        )
        on(
            Dropped,
            self._recent.on_dropped,
            self.scheduling.on_dropped,
            self.known_forks.on_dropped,
            guard.on_dropped,
            self.known_receipts.on_dropped,
            role.on_dropped,
            signer.on_dropped,
        )
        on(Committed, self.collector.on_committed)
        on(Evicted, self.scheduling.on_evicted)
        on(Forked, guard.on_forked)
        on(OwnFeedsClaimed, lambda event: guard.review_claims(event.claims))
        on(Stranded, self.reader.on_stranded)
        on(TailsDue, self._tail_requests.on_due)

        # Blobs and receipts.
        on(BlobAdded, blobs.on_added, self.attachments.on_added)
        on(AttachmentArrived, signer.on_attachment)
        on(Asked, role.on_asked, signer.on_asked, receipt_streams.on_asked)
        on(
            ReceiptsStored,
            receipt_streams.on_receipts,
            self._tail_requests.on_receipts,
            self._delivered_entries.on_receipts,
            self._delivered_blobs.on_receipts,
        )
        on(ReceiptsCounted, self.retention.on_counted, self.asks.on_counted)
        on(FeedServed, role.on_served)
        on(RoleChanged, lambda event: receipt_streams.set_relays(event.relays))

        # Whom we let in, fetch and dial.
        for change in (ContactsChanged, AllowListChanged, MembersChanged):
            on(
                change,
                self.manager.enforce_gater,
                lambda _: guard.review_witnesses(),
                rooms.strangers.review,
            )
        on(AuthorsReviewed, blobs.on_reviewed, lambda _: rooms.dialler.wake())
        on(
            AddressBookChanged,
            self.gater.on_address_book_changed,
            lambda event: guard.set_dialled(event.peer_id, event.is_listed),
            rooms.on_address_book_changed,
        )
        on(FoundFeedless, lambda event: guard.set_dialled(event.peer_id, False))

        # Connections.
        on(
            SsbConnected,
            receipt_streams.on_connected,
            self._fork_detector.on_connected,
            self._backfiller.on_connected,
            self._histories.on_connected,
            self._sessions.on_connected,
            self._ebt_streams.on_connected,
            blobs.on_connected,
        )
        on(
            SsbDisconnected,
            receipt_streams.on_disconnected,
            self._fork_detector.on_disconnected,
            self._histories.on_disconnected,
            self._sessions.on_disconnected,
            blobs.on_disconnected,
        )
        on(SessionOpened, receipt_streams.on_session_opened)
        on(CarrierConnected, rooms.on_connected)
        on(CarrierDisconnected, rooms.on_disconnected)
        on(GuestArrived, self.invite_host.on_guest)
        on(StrangerArrived, rooms.strangers.on_arrived)
        on(PeerFailed, self.explainer.on_peer_failed)
        if self.pubsub is not None:
            on(SsbConnected, self.pubsub.on_ssb_connected)
            on(Libp2pConnected, self.pubsub.on_libp2p_connected)

    # Starting.

    async def start(self, connect_in_file: Sequence[str]) -> None:
        """For a node that writes: finish what its last run left undone, and then go online."""
        self.guard.start()
        await self.collector.start()
        if self._may_meet_peers:
            await self.replica_trims.start()
            await self.eviction.start()
            await self.receipt_role.start()
            self.receipt_signer.start()
        await self.retention.start()
        if self._may_meet_peers:
            await self._go_online(connect_in_file)
        if self.opened.home is not None:
            await audience.remember(self.opened.store, self.opened.home, self.config)

    async def _go_online(self, connect_in_file: Sequence[str]) -> None:
        """Listen, dial the chosen peers, and then look for others."""
        config, dial_scheduler = self.config, self.dial_scheduler
        await self.manager.listen()
        if self._may_dial:
            await dial_scheduler.follow_config(config.connect, connect_in_file)
            dial_scheduler.resume()
            self.rooms.start()
        assert self.pubsub is not None
        self.pubsub.start()
        if config.lan:
            caps = parse_caps(config.caps)
            lan = LanDiscovery(self.opened.identity, caps, self.tcp.bound, dial_scheduler)
            await self._stack.enter_async_context(lan.running())
        if self._may_dial:
            tasks = Tasks()
            self._stack.push_async_callback(tasks.close)
            tasks.spawn(self.pubs.keep_connected(dial_scheduler))


@asynccontextmanager
async def up_to_date(services: Services) -> AsyncIterator[Services]:
    """A read-only node hears of no commit, so its services are built again if the store changed."""
    store = services.opened.store
    if store.writable or await store.read(database.data_version) == services.data_version:
        yield services
    else:
        async with AsyncExitStack() as stack:
            yield await build(services.opened, services.config, stack)


def _chosen_peers(config: Config, book: AddressBook) -> list[str]:
    """The ids of those that the owner has the node dial, other than mere rooms."""
    configured = map(parse_addresses, (*config.connect, *config.join))
    chosen = [addresses[0].id for addresses in configured if not is_only_room(addresses)]
    return [*chosen, *filter(book.is_listed_as_peer, book)]


def _all_heads(db: sqlite3.Connection) -> Mapping[str, Head]:
    return Heads(reading.each_head(db), ids.author_of)


def _topic_settings(config: Config) -> "TopicSettings":
    """The routers are loaded only for a node that can go online, so that reading starts fast."""
    from ebt_node.config.pubsub_settings import topic_settings

    return topic_settings(config)
