"""Where each name that `ebt_node` offers is defined."""

from ebt_node.node.api import Node as Node
from ebt_node.node.discovery.pubs import KnownPub as KnownPub
from ebt_node.node.feeds.private import PrivateMessage as PrivateMessage
from ebt_node.node.feeds.reader import Change as Change
from ebt_node.node.invites.redeem import Joined as Joined
from ebt_node.node.maintenance.archive_import import ImportResult as ImportResult
from ebt_node.node.maintenance.backups import Backup as Backup
from ebt_node.node.maintenance.explain import Explanation as Explanation
from ebt_node.node.maintenance.explain import PeerExplanation as PeerExplanation
from ebt_node.node.maintenance.forget import Forgotten as Forgotten
from ebt_node.node.maintenance.forks import Fork as Fork
from ebt_node.node.maintenance.migrate import MoveResult as MoveResult
from ebt_node.node.maintenance.restore import Restored as Restored
from ebt_node.node.maintenance.verify import Verification as Verification
from ebt_node.node.overview.status import PeerInfo as PeerInfo
from ebt_node.node.overview.status import Status as Status
from ebt_node.node.pubsub.subscriptions import Subscription as Subscription
from ebt_node.node.pubsub.subscriptions import TopicEvent as TopicEvent
from ebt_node.node.pubsub.subscriptions import TopicInfo as TopicInfo
from ebt_node.node.replication.catch_up import SyncResult as SyncResult
from ebt_node.replication.fetching import Progress as Progress
from ebt_node.replicator import Replicator as Replicator
from ebt_node.storage.db.invites import Invite as Invite
from ebt_node.storage.formats.messages import Entry as Entry
from ebt_node.storage.formats.messages import Message as Message
from ebt_node.storage.repair.fsck import Damage as Damage
