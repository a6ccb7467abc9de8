"""How messages, attachments and rules read to a person, in whichever command shows them."""

from typing import Any

from ebt_node.cli.app import App
from ebt_node.cli.output import count, size
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds.retention import Rule
from ebt_node.storage.formats.messages import Entry
from ebt_node.storage.keys import ids

_CONTACTS = (
    ("blocking", True, "blocks"),
    ("following", True, "follows"),
    ("blocking", False, "unblocks"),
    ("following", False, "unfollows"),
)


def feeds_in(content: Any) -> list[str]:
    """Those that `gist` may name."""
    match content:
        case {"type": "contact", "contact": str(contact)}:
            return [contact]
    return []


def gist(content: Any, app: App) -> str:
    """The kind comes first, so that no post can pass for a follow."""
    match content:
        case str():
            return "private"
        case {"type": "post", "text": str(text)}:
            return f"post     {text}"
        case {"type": "contact", "contact": contact} if ids.is_feed_id(contact):
            for field, value, verb in _CONTACTS:
                if content.get(field) is value:
                    return f"contact  {verb} {app.name(contact)}"
    return canonical.compact(content).decode()


def show_attachments(entry: Entry, app: App) -> None:
    """Each has a line of its own, with the name last, so that no text can pass for an id."""
    for file in entry.attachments:
        app.out.say(f"        attached  {file.id}  {size(file.size)}  {file.name}")


def rule_in_words(rule: Rule, app: App) -> str:
    readers, parts = rule.until_held_by, []
    if readers:
        who = app.name(readers[0]) if len(readers) == 1 else count(len(readers), "feed")
        parts.append(f"until held by {who}")
    if rule.entries is not None:
        parts.append(f"for its last {count(rule.entries, 'entry', 'entries')}")
    if rule.days is not None:
        parts.append(f"for {rule.days:g} day{'s' * (rule.days != 1)}")
    return " and ".join(parts)
