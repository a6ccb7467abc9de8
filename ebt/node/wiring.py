"""How a node starts. This is the one file that knows every service.

Each service is built from those before it, and is given only what it uses. They stop in the reverse
order. What an earlier service must learn from a later one, it learns by an event.
"""

import sqlite3
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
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
from ebt_node.replication.graph import FollowGraph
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


@dataclass(frozen=True, slots=True)
class Services:
    """What `Node`, the web layer and tests call. No service is given this."""

    opened: OpenHome
    config: Config
    # What the store looked like as the services were built.
    data_version: int
    # Nothing is loaded of others' feeds, nor of the own ones if the node is read-only.
    only_own: bool
    committer: Committer
    ebt: EbtState
    graph: FollowGraph
    driver: EbtDriver
    scheduling: SchedulerDriver
    known_forks: KnownForks
    guard: ForkGuard
    publisher: Publisher
    trimmer: Trimmer
    own_trims: OwnTrims
    replica_trims: ReplicaTrims
    missing_past: MissingPast
    own_logs: OwnLogs
    keyring: Keyring
    reader: Reader
    change_reader: ChangeReader
    next_hop: NextHop
    known_receipts: KnownReceipts
    asks: Asks
    retention: Retention
    receipt_signer: ReceiptSigner
    receipt_role: ReceiptRole
    receipt_exchange: ReceiptExchange
    gater: AccessRules
    tcp: TcpTransport
    websocket: WebSocketTransport
    libp2p: Libp2pTransport
    manager: ConnectionManager
    dial_scheduler: DialScheduler
    blob_store: BlobStore
    blobs: Blobs
    collector: Collector
    attachments: Attachments
    catch_up: CatchUp
    invite_host: InviteHost
    invite_redeemer: InviteRedeemer
    pubs: PubDirectory
    rooms: Rooms
    live_settings: LiveSettings
    # None in a node that can meet no peer.
    pubsub: "PubSub | None"
    eviction: Eviction
    fsck: Fsck
    new_import: NewImport
    new_migration: Callable[..., Migration]
    explainer: Explainer
    members: MemberReports
    tokens: Tokens
    status: StatusReporter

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


async def build(
    opened: OpenHome,
    config: Config,
    stack: AsyncExitStack,
    *,
    may_dial: bool = False,
    only_own: bool = False,
) -> Services:
    """Build every service, and put what stops each on `stack`. Nothing listens or dials yet.

    With `only_own`, they are fit only to read the store and to sign. That is all that most commands
    need, and it takes the same time however many feeds the home holds.
    """
    home, identity, store, own_id = opened.home, opened.identity, opened.store, opened.identity.id
    data_version = await store.read(database.data_version)
    events = EventBus()
    emit = events.emit

    async def load(query: Callable[[sqlite3.Connection], State], empty: State) -> State:
        """For what a node needs in order to sign, and a command that only reads can do without."""
        return empty if only_own and not store.writable else await store.read(query)

    # The disk: one committer writes it, and a pool of threads checks signatures for it.
    verifiers = Verifiers()
    stack.callback(verifiers.shutdown, cancel_futures=True)
    own_heads: dict[str, int] = await load(partial(publish_locks.own_heads, own_id=own_id), {})
    watermark = Watermark(home.watermark if home and store.writable else None, own_id, own_heads)
    stack.callback(watermark.close)
    committer = Committer(store, on_commit=partial(emit, Committed()))
    stack.push_async_callback(committer.close)
    spare_bytes = partial(space.spare_bytes, home.path if home else None, config.disk_reserve)

    # The EBT machine, with what it holds, and the scheduler that tells it what to fetch.
    heads = partial(reading.heads_of, author=own_id) if only_own else _all_heads
    ebt = Ebt(own_id, await load(heads, {}), config.replication, ids.author_of)
    scope, members_of = Scope(config.hops, config.logs), config.members_feed(own_id)
    scheduler, own_contacts = await load_scheduler(
        store, committer, identity, ebt, scope, members_of, only_own=only_own
    )
    holdings, graph = ebt.holdings, scheduler.graph
    driver = EbtDriver(ebt, emit)
    stack.callback(driver.close)
    scheduling = SchedulerDriver(driver, scheduler, own_contacts, committer, emit)
    stack.callback(scheduling.close)

    # Feeds: reading them, and signing our own once the fork guard allows it.
    recent = RecentRuns()
    keyring = Keyring(identity)
    grant_index = GrantIndex(keyring, committer, holdings)
    honours = TrimPolicy(holdings, config.honour_trims).honours
    missing_past = MissingPast(store, holdings, keyring, honours)
    reader = Reader(store, committer, holdings.heads, recent, keyring, missing_past)
    stack.callback(reader.close)
    change_reader = ChangeReader(store, keyring)
    stack.callback(change_reader.close)
    known_forks = KnownForks(store, emit, await load(forks.splits, {}))
    forked_at = known_forks.sequences
    book = await AddressBook.load(store, committer, emit)
    configured = map(parse_addresses, (*config.connect, *config.join))
    chosen = [addresses[0].id for addresses in configured if not is_only_room(addresses)]
    chosen += filter(book.is_listed_as_peer, book)
    witnesses = Witnesses(own_id, chosen, await store.read(indexes.pubs_named_by, own_id))
    holds = Holds(committer, await load(publish_locks.load, {}))
    guard = ForkGuard(ebt, driver.ask_again, driver.changed, witnesses, forked_at, holds, watermark)
    stack.callback(guard.close)
    publisher = Publisher(identity, committer, guard, emit)
    trimmer = Trimmer(store, committer, emit, lambda: collector.sweep())
    replica_trims = ReplicaTrims(own_id, store, trimmer, honours)
    stack.push_async_callback(replica_trims.close)
    own_logs = OwnLogs(identity, store, committer, publisher, config.readers)

    # Replication. It is built before the peers, so it stops after them and stores all they sent.
    fork_detector = ForkDetector(driver, forked_at, store, committer, verifiers, emit)
    delivered = partial(Delivered, store, keyring, trimmer)
    disk_room = delivered(lambda size: spare_bytes() < size, for_blobs=False)
    ingest = Ingest(
        driver,
        scheduling,
        fork_detector,
        verifiers,
        store,
        committer,
        spare_bytes,
        disk_room.make_room,
        honours,
        emit,
    )
    stack.push_async_callback(ingest.close)
    clocks = PeerClocks(store, committer, ebt)
    stack.push_async_callback(clocks.close)
    sessions = Sessions(driver, clocks, emit)
    histories = HistoryStreams(driver, sessions, ingest, store, reader)
    ebt_streams = EbtStreams(
        driver, sessions, ingest, store, recent, emit, fallback=histories.fetch
    )
    next_hop = NextHop(driver, sessions, fork_detector, store, committer)
    backfiller = Backfiller(driver, ingest, fork_detector, store, verifiers, honours)
    restarts = Restarts(
        driver, fork_detector, store, committer, honours, keyring, witnesses.is_trusted, emit
    )
    tail_requests = TailRequests(driver, sessions, backfiller, restarts)
    copies = Copies(driver, sessions, fork_detector, store, committer)
    own_trims = OwnTrims(identity, store, publisher, trimmer, copies.of)

    # Peers: the gater, the transports, the one table of connections, and when to dial.
    may_meet_peers = store.writable and not only_own
    topics = _topic_settings(config) if may_meet_peers else None
    invitations = Invitations(await load(invites.keys, set()), await load(invites.invited, set()))
    is_private = config.on_private_network
    dialled = [*chosen, *(one[0].id for one in (topics.direct if topics else ()))]
    gater = AccessRules(
        holdings,
        graph,
        invitations,
        config.allow,
        dialled,
        emit,
        is_private=is_private,
        is_room=config.room,
    )
    upgrader = Upgrader(identity, parse_caps(config.caps), config.limits, gater)
    tcp = TcpTransport(upgrader, config.listen, config.external)
    websocket = WebSocketTransport(upgrader, config, home.path if home else None)
    libp2p_limits = topics.table.libp2p if topics else Libp2pLimits()
    libp2p = Libp2pTransport(identity, gater, libp2p_limits, config.libp2p, config.external)
    others = [make(upgrader) for make in transport.REGISTERED]
    manager = ConnectionManager(
        own_id, [tcp, websocket, libp2p, *others], gater, config.limits, emit
    )
    stack.push_async_callback(manager.close)
    address_filter = AddressFilter(dial_private=topics is not None and topics.table.dial_private)
    dial_scheduler = DialScheduler(own_id, manager, book, address_filter)
    stack.push_async_callback(dial_scheduler.close)

    # Blobs.
    pub = config.pub
    blob_store = BlobStore(
        BlobFolder(home.blobs) if home else BlobsInMemory(),
        pub.max_blob_bytes,
        pub.blob_budget,
        spare_bytes,
        on_added=lambda digest: emit(BlobAdded(digest)),
    )
    blob_room = delivered(blob_store.shortage, for_blobs=True)
    blobs = Blobs(blob_store, pub, store, committer, holdings, graph, blob_room.make_room)
    stack.push_async_callback(blobs.close)
    collector: Collector = Collector(
        blob_store, store, committer, identity, keyring, blobs.on_unattached
    )
    stack.push_async_callback(collector.close)
    attachments = Attachments(blobs, blob_store, collector, store, keyring, emit)
    stack.push_async_callback(attachments.close)

    # Receipts and retention, and `sync`, which waits for feeds, then blobs, then those two.
    receipt_book = await store.read(load_book) if may_meet_peers else ReceiptBook({})
    known_receipts = KnownReceipts(own_id, receipt_book, committer, emit)
    reports = ReceiptReports(identity, keyring, config.disk_budget, config.readers)
    asks = Asks(identity, receipt_book, publisher, store, reports)
    retention = Retention(reports, await load(rules, {}), asks, trimmer, store, committer)
    stack.push_async_callback(retention.close)
    signer = ReceiptSigner(
        identity, known_receipts, keyring, holdings, store, blob_store, config.disk_budget
    )
    stack.push_async_callback(signer.close)
    role = ReceiptRole(known_receipts, keyring, holdings, store, committer, emit)
    stack.push_async_callback(role.close)
    exchange = ReceiptExchange(ebt, receipt_book, relays=False)
    settlers = known_receipts.settle, role.settle, signer.settle, retention.settle
    receipt_streams = ReceiptStreams(exchange, known_receipts, driver, verifiers, settlers)
    level_check = LevelCheck(driver, fork_detector)
    catch_up = CatchUp(
        manager,
        driver,
        sessions,
        level_check,
        guard,
        missing_past,
        replica_trims.settle,
        blobs.settle,
        receipt_streams.settle,
    )

    # Rooms, the pubs that feeds name, and invites in both directions.
    pubs = PubDirectory(store, holdings, pub)
    live_settings = LiveSettings(config, upgrader, gater, manager, scheduling, pubs)
    rooms = Rooms(
        upgrader,
        manager,
        dial_scheduler,
        book,
        address_filter,
        gater,
        holdings,
        lambda: live_settings.config,
        emit,
        may_dial=may_dial,
    )
    stack.push_async_callback(rooms.close)
    manager.add_transport(rooms.transport)
    invite_host = InviteHost(
        identity,
        store,
        committer,
        publisher,
        holdings,
        graph,
        invitations,
        manager,
        lambda: [*tcp.addresses()[:1], *websocket.addresses()[:1], *rooms.transport.addresses()],
        lambda: live_settings.config,
    )
    stack.push_async_callback(invite_host.close)
    invite_redeemer = InviteRedeemer(
        own_id,
        store,
        publisher,
        guard,
        graph,
        manager,
        dial_scheduler,
        Settling(opened, graph, manager, lambda: live_settings.config, live_settings.set_network),
        catch_up_with=partial(catch_up.caught_up, timeout=INVITE_SYNC_SECONDS),
        request=lambda feeds: scheduling.request(feeds, None, stop=False),
        join_room=rooms.join,
        vet=rooms.links.vet_invite,
    )

    # Maintenance.
    eviction = Eviction(config.disk_budget, store, committer, holdings, scheduling.settle, emit)
    stack.push_async_callback(eviction.close)
    fsck = Fsck(opened, committer, guard, blob_store, emit)
    new_import = partial(
        Import, own_id, committer, verifiers, guard, honours, replica_trims.settle, emit
    )
    new_migration = partial(Migration, opened, guard, blob_store, new_import)
    members = MemberReports(store, ebt, manager, exchange, forked_at, config.silent_minutes * 60)
    explainer = Explainer(
        opened,
        committer,
        ebt,
        scheduler,
        forked_at,
        guard,
        PeerExplainer(store, ebt, manager),
        members,
        keyring,
        missing_past,
        reports.notes,
    )

    # Topics. They stop first, so that they can say goodbye over connections that are still open.
    pubsub = None
    if topics is not None:
        from ebt_node.node.pubsub.service import PubSub

        pubsub = PubSub(
            identity,
            topics,
            holdings,
            verifiers,
            manager,
            dial_scheduler,
            address_filter,
            own_address=lambda: None if tcp.announced is None else str(tcp.announced),
            may_dial=may_dial,
        )
        stack.push_async_callback(pubsub.close)

    # `status`, which gathers the warnings of the others.
    warners: list[HasWarnings] = [guard, ingest, scheduling, gater, manager, tcp, libp2p, blobs]
    warners += [rooms.attendance, pubsub] if pubsub else []
    status = StatusReporter(
        opened, ebt, manager, book, dial_scheduler.errors, warners, reports.warnings, missing_past
    )

    # Who hears of what, and in which order. The scheduler hears of a commit before the guard and
    # the readers do, since they need its blocks in force and its heads known.
    events.on(Stored, recent.on_stored, scheduling.on_stored, known_forks.on_stored)
    events.on(
        Stored, guard.on_stored, reader.on_stored, change_reader.on_stored, catch_up.on_stored
    )
    events.on(Stored, blobs.on_stored, collector.on_stored, eviction.on_stored)
    events.on(Stored, replica_trims.on_stored)
    events.on(Stranded, reader.on_stranded)
    events.on(Committed, collector.on_committed)
    events.on(Stored, grant_index.on_stored)
    events.on(Stored, pubs.on_stored)
    events.on(Dropped, recent.on_dropped, scheduling.on_dropped, known_forks.on_dropped)
    events.on(Dropped, guard.on_dropped)
    events.on(Stored, known_receipts.on_stored, role.on_stored, signer.on_stored)
    events.on(Stored, retention.on_stored)
    events.on(Dropped, known_receipts.on_dropped, role.on_dropped, signer.on_dropped)
    events.on(Asked, role.on_asked, signer.on_asked, receipt_streams.on_asked)
    events.on(AttachmentArrived, signer.on_attachment)
    events.on(ReceiptsStored, receipt_streams.on_receipts, tail_requests.on_receipts)
    events.on(ReceiptsStored, disk_room.on_receipts, blob_room.on_receipts)
    events.on(ReceiptsCounted, retention.on_counted, asks.on_counted)
    events.on(RoleChanged, lambda role: receipt_streams.set_relays(role.relays))
    events.on(SessionOpened, receipt_streams.on_session_opened)
    events.on(SsbConnected, receipt_streams.on_connected)
    events.on(SsbDisconnected, receipt_streams.on_disconnected)
    events.on(FeedServed, role.on_served)
    events.on(Evicted, scheduling.on_evicted)
    events.on(Forked, guard.on_forked)
    events.on(OwnFeedsClaimed, lambda event: guard.review_claims(event.claims))
    events.on(TailsDue, tail_requests.on_due)
    events.on(ContactsChanged, manager.enforce_gater, lambda _: guard.review_witnesses())
    events.on(AuthorsReviewed, blobs.on_reviewed)
    events.on(AllowListChanged, manager.enforce_gater, lambda _: guard.review_witnesses())
    events.on(MembersChanged, manager.enforce_gater, lambda _: guard.review_witnesses())
    events.on(AddressBookChanged, gater.on_address_book_changed)
    events.on(AddressBookChanged, lambda entry: guard.set_dialled(entry.peer_id, entry.is_listed))
    events.on(
        SsbConnected, fork_detector.on_connected, backfiller.on_connected, histories.on_connected
    )
    events.on(SsbConnected, sessions.on_connected, ebt_streams.on_connected, blobs.on_connected)
    events.on(SsbDisconnected, fork_detector.on_disconnected, histories.on_disconnected)
    events.on(SsbDisconnected, sessions.on_disconnected, blobs.on_disconnected)
    events.on(CarrierConnected, rooms.on_connected)
    events.on(CarrierDisconnected, rooms.on_disconnected)
    events.on(AddressBookChanged, rooms.on_address_book_changed)
    events.on(AuthorsReviewed, lambda _: rooms.dialler.wake())
    events.on(FoundFeedless, lambda found: guard.set_dialled(found.peer_id, False))
    events.on(StrangerArrived, rooms.strangers.on_arrived)
    for change in (ContactsChanged, AllowListChanged, MembersChanged):
        events.on(change, rooms.strangers.review)
    events.on(GuestArrived, invite_host.on_guest)
    events.on(PeerFailed, explainer.on_peer_failed)
    events.on(BlobAdded, blobs.on_added, attachments.on_added)
    if pubsub is not None:
        events.on(SsbConnected, pubsub.on_ssb_connected)
        events.on(Libp2pConnected, pubsub.on_libp2p_connected)

    return Services(
        opened=opened,
        config=config,
        data_version=data_version,
        only_own=only_own,
        committer=committer,
        ebt=ebt,
        graph=graph,
        driver=driver,
        scheduling=scheduling,
        known_forks=known_forks,
        guard=guard,
        publisher=publisher,
        trimmer=trimmer,
        own_trims=own_trims,
        replica_trims=replica_trims,
        missing_past=missing_past,
        own_logs=own_logs,
        keyring=keyring,
        reader=reader,
        change_reader=change_reader,
        next_hop=next_hop,
        known_receipts=known_receipts,
        asks=asks,
        retention=retention,
        receipt_signer=signer,
        receipt_role=role,
        receipt_exchange=exchange,
        gater=gater,
        tcp=tcp,
        websocket=websocket,
        libp2p=libp2p,
        manager=manager,
        dial_scheduler=dial_scheduler,
        blob_store=blob_store,
        blobs=blobs,
        collector=collector,
        attachments=attachments,
        catch_up=catch_up,
        invite_host=invite_host,
        invite_redeemer=invite_redeemer,
        pubs=pubs,
        rooms=rooms,
        live_settings=live_settings,
        pubsub=pubsub,
        eviction=eviction,
        fsck=fsck,
        new_import=new_import,
        new_migration=new_migration,
        explainer=explainer,
        members=members,
        tokens=Tokens(home.tokens if home else None, is_writer=store.writable),
        status=status,
    )


async def go_online(
    services: Services, stack: AsyncExitStack, connect_in_file: Sequence[str], *, may_dial: bool
) -> None:
    """Make room, listen, dial the chosen peers, and then look for others."""
    opened, config, dial_scheduler = services.opened, services.config, services.dial_scheduler
    services.guard.start()
    await services.collector.start()
    if services.pubsub is None:
        await services.retention.start()
        await _remember_audience(opened, config)
        return
    await services.replica_trims.start()
    await services.eviction.start()
    await services.receipt_role.start()
    services.receipt_signer.start()
    await services.retention.start()
    await services.manager.listen()
    if may_dial:
        await dial_scheduler.follow_config(config.connect, connect_in_file)
        dial_scheduler.resume()
        services.rooms.start()
    services.pubsub.start()
    if config.lan:
        caps, bound = parse_caps(config.caps), services.tcp.bound
        lan = LanDiscovery(opened.identity, caps, bound, dial_scheduler)
        await stack.enter_async_context(lan.running())
    if may_dial:
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.spawn(services.pubs.keep_connected(dial_scheduler))
    await _remember_audience(opened, config)


async def _remember_audience(opened: OpenHome, config: Config) -> None:
    if opened.home is not None:
        await audience.remember(opened.store, opened.home, config)


@asynccontextmanager
async def up_to_date(services: Services) -> AsyncIterator[Services]:
    """A read-only node hears of no commit, so its services are built again if the store changed."""
    store = services.opened.store
    if store.writable or await store.read(database.data_version) == services.data_version:
        yield services
    else:
        async with AsyncExitStack() as stack:
            yield await build(services.opened, services.config, stack)


def _all_heads(db: sqlite3.Connection) -> Mapping[str, Head]:
    return Heads(reading.each_head(db), ids.author_of)


def _topic_settings(config: Config) -> "TopicSettings":
    """The routers are loaded only for a node that can go online, so that reading starts fast."""
    from ebt_node.config.pubsub_settings import topic_settings

    return topic_settings(config)
