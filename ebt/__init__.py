"""Replicates signed append-only logs and live topics between peers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ebt_node.errors import (
    EbtError,
    GapError,
    HomeBusyError,
    InvalidInputError,
    InvalidMessageError,
    NetworkError,
    NodeStoppedError,
    NotFoundError,
    NotServingError,
    PrivateLogError,
    PublishRefusedError,
    StorageError,
)

if TYPE_CHECKING:
    from ebt_node._public import *  # noqa: F403

__all__ = [  # noqa: F405
    "AttachedNode",
    "Attachment",
    "Backup",
    "BlobInfo",
    "BlockingNode",
    "BlockingSubscription",
    "Change",
    "Collected",
    "Damage",
    "EbtError",
    "Entry",
    "Explanation",
    "Forgotten",
    "Fork",
    "GapError",
    "HomeBusyError",
    "ImportResult",
    "InvalidInputError",
    "InvalidMessageError",
    "Invite",
    "InviteCode",
    "Joined",
    "KnownPub",
    "LogInfo",
    "Message",
    "MoveResult",
    "NetworkError",
    "Node",
    "NodeStoppedError",
    "NotFoundError",
    "NotServingError",
    "PeerExplanation",
    "PeerInfo",
    "PrivateLogError",
    "PrivateMessage",
    "Progress",
    "PublishRefusedError",
    "Replicator",
    "Restored",
    "Retained",
    "RoomInfo",
    "Rule",
    "Status",
    "StorageError",
    "Subscription",
    "SyncResult",
    "Token",
    "TopicEvent",
    "TopicInfo",
    "Trimmed",
    "Verification",
]


def __getattr__(name: str) -> Any:
    """The node loads on first use, since every command and Spark executor imports this file."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ebt_node._public"), name)


def __dir__() -> list[str]:
    return __all__
