"""How much of the home a command's own node must load."""

from collections.abc import Mapping
from typing import Any

from ebt_node.web.operation import AnyOperation

# The operations that use the store and the own feeds, and never ask which other feeds are held or
# fetched. One that is not listed gets a node that has loaded everything.
ONLY_OWN = frozenset(
    (
        *("whoami", "names", "clock", "logs", "forks", "read", "read_changes", "read_private"),
        *("get", "get_blob", "blobs", "invites", "tokens"),
        *("backup", "export_archive", "check_archive_target"),
        *("publish", "publish_many", "publish_private", "append", "append_files"),
        *("share", "unshare", "follow", "add_blob", "create_token", "revoke_token"),
    )
)


def needs_everything(operation: AnyOperation, given: Mapping[str, Any]) -> bool:
    """A live read of a log must know whether its first entries are still to be fetched."""
    is_live_log = operation.name == "read" and given.get("live") and given.get("log")
    return bool(is_live_log) or operation.name not in ONLY_OWN
