"""How a node starts. This is the one file that knows every service.

Each service is built from those before it, and is given only what it uses. They stop in the reverse
order. What an earlier service must learn from a later one, it learns by an event.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ebt_node.config import audience
from ebt_node.config.settings import Config
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.netproto.libp2p.limits import TransportLimits as Libp2pLimits
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.node.blobs.service import BlobAdded, Blobs
from ebt_node.node.discovery.lan import LanDiscovery
from ebt_node.node.discovery.pubs import PubDirectory
from ebt_node.node.events import EventBus
from ebt_node.node.feeds.events import ContactsChanged, Dropped, Evicted, Forked, Stored
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.feeds.forks import KnownForks
from ebt_node.node.feeds.own_contacts import OwnContacts
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.feeds.reader import Reader
from ebt_node.node.feeds.recent import RecentRuns
from ebt_node.node.feeds.witnesses import Witnesses
from ebt_node.node.home import OpenHome
from ebt_node.node.invites.host import InviteHost
from ebt_node.node.invites.redeem import InviteRedeemer
from ebt_node.node.maintenance.archive_import import Import, NewImport
from ebt_node.node.maintenance.eviction import Eviction
from ebt_node.node.maintenance.explain import Explainer
from ebt_node.node.maintenance.migrate import Move
from ebt_node.node.maintenance.status import StatusReporter
from ebt_node.node.maintenance.verify import Fsck
from ebt_node.node.peers import transport
from ebt_node.node.peers.address_book import AddressBook, AddressBookChanged
from ebt_node.node.peers.address_filter import AddressFilter
from ebt_node.node.peers.dial_scheduler import DialScheduler
from ebt_node.node.peers.gater import AccessRules, Invitations
from ebt_node.node.peers.libp2p import Libp2pConnected, Libp2pTransport
from ebt_node.node.peers.manager import ConnectionManager, GuestArrived
from ebt_node.node.peers.peer import PeerFailed
from ebt_node.node.peers.ssb import SsbConnected, SsbDisconnected, Upgrader
from ebt_node.node.peers.tcp import TcpTransport
from ebt_node.node.replication.catch_up import CatchUp
from ebt_node.node.replication.clocks import PeerClocks
from ebt_node.node.replication.driver import EbtDriver, Stepped
from ebt_node.node.replication.ebt_streams import EbtStreams
from ebt_node.node.replication.fork_detection import ForkDetector
from ebt_node.node.replication.history import HistoryStreams
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.interest import Interest, load_wishes
from ebt_node.node.replication.level_check import LevelCheck
from ebt_node.node.replication.receipts import Receipts
from ebt_node.node.replication.sessions import Sessions
from ebt_node.node.waiting import Tasks, now
from ebt_node.replication.core import Ebt
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.scheduler import Scheduler, Scope
from ebt_node.replication.state import EbtState
from ebt_node.storage.blobs.blob_files import BlobFolder, BlobsInMemory
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db import database
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import forks, indexes, publish_locks, reading
from ebt_node.storage.files import space
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers
from ebt_node.storage.network import invites

if TYPE_CHECKING:
    from ebt_node.node.pubsub.service import PubSub

# How long a restored node waits for its own feed from a pub whose invite it redeems.
INVITE_SYNC_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Services:
    """What `Node`'s methods call. No service is given this."""

    opened: OpenHome
    config: Config
    # What the store looked like as the services were built.
    data_version: int
    committer: Committer
    ebt: EbtState
    graph: FollowGraph
    driver: EbtDriver
    interest: Interest
    known_forks: KnownForks
    guard: ForkGuard
    publisher: Publisher
    reader: Reader
    receipts: Receipts
    gater: AccessRules
    tcp: TcpTransport
    libp2p: Libp2pTransport
    manager: ConnectionManager
    dial_scheduler: DialScheduler
    blob_store: BlobStore
    blobs: Blobs
    catch_up: CatchUp
    invite_host: InviteHost
    invite_redeemer: InviteRedeemer
    pubs: PubDirectory
    # None in a read-only node.
    pubsub: "PubSub | None"
    eviction: Eviction
    fsck: Fsck
    new_import: NewImport
    new_move: Callable[..., Move]
    explainer: Explainer
    status: StatusReporter

    def present_config(self) -> Config:
        """With the allow list as it is now, since a running node can be given another."""
        return replace(self.config, allow=self.gater.allow)


async def build(
    opened: OpenHome, config: Config, stack: AsyncExitStack, *, may_dial: bool = False
) -> Services:
    """Build every service, and put what stops each on `stack`. Nothing listens or dials yet."""
    home, identity, store, own_id = opened.home, opened.identity, opened.store, opened.identity.id
    data_version = await store.read(database.data_version)
    events = EventBus()
    emit = events.emit

    # The disk: one committer writes it, and a pool of threads checks signatures for it.
    verifiers = Verifiers()
    stack.callback(verifiers.shutdown, cancel_futures=True)
    committer = Committer(store)
    stack.push_async_callback(committer.close)
    spare_bytes = partial(space.spare_bytes, home.path if home else None, config.disk_reserve)

    # The EBT machine, with what it holds, and the scheduler that tells it what to fetch.
    ebt = Ebt(own_id, await store.read(reading.heads), config.replication, ids.author_of)
    wishes = await store.read(load_wishes)
    own_contacts = await store.read(OwnContacts, identity, committer, wishes.edges.get(own_id, {}))
    if store.writable and own_contacts.is_index_behind:
        own_contacts.update_index()
    wishes.edges[own_id] = own_contacts.edges()
    scheduler = Scheduler(ebt, wishes, Scope(config.hops, config.logs), now())
    holdings, graph = ebt.holdings, scheduler.graph
    driver = EbtDriver(ebt, emit)
    stack.callback(driver.close)
    interest = Interest(driver, scheduler, own_contacts, committer, emit)

    # Feeds: reading them, and signing our own once the fork guard allows it.
    recent = RecentRuns()
    reader = Reader(store, committer, holdings.heads, recent)
    stack.callback(reader.close)
    known_forks = KnownForks(store, emit, await store.read(forks.splits))
    book = await store.read(AddressBook, committer, emit)
    chosen = [parse_addresses(text)[0].id for text in (*config.connect, *config.join)]
    witnesses = Witnesses(own_id, [*chosen, *book], await store.read(indexes.pubs_named_by, own_id))
    held = await store.read(publish_locks.load)
    mark = home.watermark if home is not None and store.writable else None
    guard = ForkGuard(
        ebt, driver.ask_again, committer, witnesses, known_forks.sequences, held, mark
    )
    publisher = Publisher(identity, committer, guard, emit)

    # Replication. It comes before the peers, so that it stores what they sent before it stops.
    fork_detector = ForkDetector(driver, known_forks.sequences, store, committer, verifiers, emit)
    ingest = Ingest(
        driver, scheduler.withholding, fork_detector, verifiers, store, committer, spare_bytes, emit
    )
    stack.push_async_callback(ingest.close)
    clocks = PeerClocks(store, committer, ebt)
    stack.push_async_callback(clocks.close)
    sessions = Sessions(driver, clocks, emit)
    histories = HistoryStreams(driver, sessions, ingest, store, reader)
    ebt_streams = EbtStreams(driver, sessions, ingest, store, recent, fallback=histories.fetch)
    receipts = Receipts(driver, sessions, fork_detector, store, committer)

    # Peers: the gater, the transports, the one table of connections, and when to dial.
    topics = None
    if (
        store.writable
    ):  # The routers load only for a node that can go online, so reading starts fast.
        from ebt_node.config.pubsub_settings import topic_settings

        topics = topic_settings(config)
    invitations = Invitations(await store.read(invites.keys), await store.read(invites.invited))
    is_private = config.on_private_network
    gater = AccessRules(holdings, graph, invitations, config.allow, is_private=is_private)
    upgrader = Upgrader(identity, parse_caps(config.caps), config.limits, gater)
    tcp = TcpTransport(upgrader, config.listen, config.external)
    libp2p_limits = topics.table.libp2p if topics else Libp2pLimits()
    libp2p = Libp2pTransport(identity, gater, libp2p_limits, config.libp2p, config.external)
    others = [make(upgrader) for make in transport.REGISTERED]
    manager = ConnectionManager(own_id, [tcp, libp2p, *others], gater, config.limits, emit)
    stack.push_async_callback(manager.close)
    address_filter = AddressFilter(dial_private=topics is not None and topics.table.dial_private)
    dial_scheduler = DialScheduler(own_id, manager, book, address_filter)
    stack.push_async_callback(dial_scheduler.close)

    # Blobs, and `sync`, which waits for both feeds and blobs.
    pub = config.pub
    blob_store = BlobStore(
        BlobFolder(home.blobs) if home else BlobsInMemory(),
        pub.max_blob_bytes,
        pub.blob_budget,
        spare_bytes,
        on_added=lambda digest: emit(BlobAdded(digest)),
    )
    blobs = Blobs(blob_store, pub, store, committer, holdings, graph)
    stack.push_async_callback(blobs.close)
    level_check = LevelCheck(driver, fork_detector)
    catch_up = CatchUp(manager, driver, sessions, level_check, guard, blobs.settle)

    # Invites, both ways.
    invite_host = InviteHost(
        opened, committer, publisher, holdings, graph, invitations, manager, tcp.addresses
    )
    stack.push_async_callback(invite_host.close)
    invite_redeemer = InviteRedeemer(
        opened,
        publisher,
        guard,
        graph,
        manager,
        dial_scheduler,
        catch_up_with=partial(catch_up.caught_up, timeout=INVITE_SYNC_SECONDS),
        request=lambda feed: interest.request([feed], None, stop=False),
    )

    # Maintenance.
    eviction = Eviction(config.disk_budget, store, committer, holdings, emit)
    stack.push_async_callback(eviction.close)
    fsck = Fsck(opened, committer, guard, blob_store, emit)
    new_import = partial(Import, own_id, committer, verifiers, guard, emit)
    explainer = Explainer(opened, committer, ebt, scheduler, known_forks.sequences, guard, manager)

    # Who hears of what. The handlers of an event run in this order.
    events.on(Stored, recent.on_stored, interest.on_stored, known_forks.on_stored, guard.on_stored)
    events.on(Stored, reader.on_stored, catch_up.on_stored, blobs.on_stored, eviction.on_stored)
    events.on(Dropped, recent.on_dropped, known_forks.on_dropped, interest.on_dropped)
    events.on(Evicted, interest.on_evicted)
    events.on(Forked, guard.on_forked)
    events.on(Stepped, interest.on_stepped, lambda step: guard.review_claims(step.out_of_reach))
    events.on(ContactsChanged, lambda _: manager.enforce_gater(), blobs.on_contacts_changed)
    events.on(
        AddressBookChanged, lambda change: guard.set_dialled(change.peer_id, change.is_listed)
    )
    events.on(SsbConnected, fork_detector.on_connected, histories.on_connected)
    events.on(SsbConnected, ebt_streams.on_connected, blobs.on_connected)
    events.on(SsbDisconnected, fork_detector.on_disconnected, histories.on_disconnected)
    events.on(SsbDisconnected, sessions.on_disconnected, blobs.on_disconnected)
    events.on(GuestArrived, invite_host.on_guest)
    events.on(PeerFailed, explainer.on_peer_failed)
    events.on(BlobAdded, blobs.on_added)
    warnings = [one.warnings for one in (guard, ingest, interest, tcp, libp2p, blobs)]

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
        events.on(SsbConnected, pubsub.ssb.on_connected, pubsub.swarm.on_connected)
        events.on(Libp2pConnected, pubsub.libp2p.on_connected)
        warnings.append(pubsub.swarm.warnings)

    return Services(
        opened=opened,
        config=config,
        data_version=data_version,
        committer=committer,
        ebt=ebt,
        graph=graph,
        driver=driver,
        interest=interest,
        known_forks=known_forks,
        guard=guard,
        publisher=publisher,
        reader=reader,
        receipts=receipts,
        gater=gater,
        tcp=tcp,
        libp2p=libp2p,
        manager=manager,
        dial_scheduler=dial_scheduler,
        blob_store=blob_store,
        blobs=blobs,
        catch_up=catch_up,
        invite_host=invite_host,
        invite_redeemer=invite_redeemer,
        pubs=PubDirectory(store, holdings),
        pubsub=pubsub,
        eviction=eviction,
        fsck=fsck,
        new_import=new_import,
        new_move=partial(Move, opened, guard, blob_store, new_import),
        explainer=explainer,
        status=StatusReporter(opened, ebt, manager, book, dial_scheduler.errors, warnings),
    )


async def go_online(
    services: Services, stack: AsyncExitStack, connect_in_file: Sequence[str], *, may_dial: bool
) -> None:
    """Make room, listen, dial the chosen peers, and then look for others."""
    opened, config, dial_scheduler = services.opened, services.config, services.dial_scheduler
    assert services.pubsub is not None
    await services.eviction.start()
    await services.manager.listen()
    if may_dial:
        await dial_scheduler.follow_config(config.connect, connect_in_file)
        dial_scheduler.resume()
    services.pubsub.start()
    if config.lan:
        caps, bound = parse_caps(config.caps), services.tcp.bound
        lan = LanDiscovery(opened.identity, caps, bound, dial_scheduler)
        await stack.enter_async_context(lan.running())
    if may_dial and (pub := config.pub).dial_pubs:
        tasks = Tasks()
        stack.push_async_callback(tasks.close)
        tasks.spawn(services.pubs.keep_connected(dial_scheduler, pub))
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
