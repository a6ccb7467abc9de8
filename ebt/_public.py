"""Where each name that `ebt_node` offers is defined."""

from ebt_node.node.api import Node as Node
from ebt_node.node.care.backups import Backup as Backup
from ebt_node.node.care.dropping import Forgotten as Forgotten
from ebt_node.node.care.explaining import Explanation as Explanation
from ebt_node.node.care.explaining import PeerExplanation as PeerExplanation
from ebt_node.node.care.forks import Fork as Fork
from ebt_node.node.care.restoring import Restored as Restored
from ebt_node.node.care.verifying import Verification as Verification
from ebt_node.node.feeds.importing import ImportResult as ImportResult
from ebt_node.node.feeds.readers import Change as Change
from ebt_node.node.pub.directory import KnownPub as KnownPub
from ebt_node.node.pub.moving import MoveResult as MoveResult
from ebt_node.node.pub.private import PrivateMessage as PrivateMessage
from ebt_node.node.pub.redeeming import Joined as Joined
from ebt_node.node.replicator import Replicator as Replicator
from ebt_node.node.reports import PeerInfo as PeerInfo
from ebt_node.node.reports import Status as Status
from ebt_node.node.syncing.levelling import SyncResult as SyncResult
from ebt_node.node.topics.subscriptions import Subscription as Subscription
from ebt_node.node.topics.subscriptions import TopicEvent as TopicEvent
from ebt_node.node.topics.subscriptions import TopicInfo as TopicInfo
from ebt_node.replication.fetching import Progress as Progress
from ebt_node.storage.auditing import Damage as Damage
from ebt_node.storage.invites import Invite as Invite
from ebt_node.storage.messages import Entry as Entry
from ebt_node.storage.messages import Message as Message
