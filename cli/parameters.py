"""The types of arguments, and the options that several commands take.

A type says what the shell completes, and how a feed may be written. Every command loads this
file, so what reads the home is imported only when a shell asks.
"""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import click

from ebt_node.spelling import closest

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Offers = list["CompletionItem"]


class Text(click.types.StringParamType):
    """Any text. The node checks it, with the same errors for every kind of caller."""

    def __init__(self, offers: Callable[[click.Context, str], Offers]) -> None:
        self._offers = offers

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Offers:
        return self._offers(ctx, incomplete)


class FeedType(click.types.StringParamType):
    """A feed, which `ebt_node.cli.feed_arguments` turns into its id before the command runs."""

    def __init__(self, *, whole: bool, with_log: bool = False, is_peer: bool = False) -> None:
        # Anyone can claim a name or grind a short id. So whatever signs, gives access, deletes,
        # or changes what is fetched takes only a whole id.
        self.whole = whole
        # Whether `FEED/NAME` stands for the command's `--log NAME`.
        self.with_log = with_log
        self.is_peer = is_peer

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> Offers:
        from ebt_node.cli import offers

        return offers.feeds(ctx, incomplete, by_name=not self.whole, with_log=self.with_log)


class Choice(click.Choice[str]):
    """Suggests the choice that a mistyped one is nearest to."""

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        message = super().get_invalid_choice_message(value, ctx)
        meant = closest(value, self.choices)
        return f"{message} Did you mean {meant!r}?" if meant else message


def offering(words: Collection[str]) -> Text:
    """For a flag that overrides a setting, and is refused as that setting is."""
    return Text(lambda _, typed: [_item(word) for word in words if word.startswith(typed)])


def texts_in(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """What was given for a parameter, which may be optional or repeated."""
    return (value,) if isinstance(value, str) else value or ()


def _item(value: str, kind: str = "plain") -> "CompletionItem":
    from click.shell_completion import CompletionItem

    return CompletionItem(value, kind)


def _own_logs(context: click.Context, typed: str) -> Offers:
    from ebt_node.cli import offers

    return offers.logs(context, typed, "me")


def _all_logs(context: click.Context, typed: str) -> Offers:
    from ebt_node.cli import offers

    return offers.logs(context, typed, None)


def _logs_of_the_feed_given(context: click.Context, typed: str) -> Offers:
    from ebt_node.cli import offers

    # While an option lacks its value, click leaves the arguments unparsed.
    given = [context.params.get("feed"), *(context.params.get("feeds") or ()), *context.args]
    return offers.logs(context, typed, next(filter(None, given), None))


FILE = Text(lambda _, typed: [_item(typed, "file")])
FOLDER = Text(lambda _, typed: [_item(typed, "dir")])
OWN_LOG = Text(_own_logs)
LOG = Text(_logs_of_the_feed_given)
FEED = FeedType(whole=False)
FEED_OR_LOG = FeedType(whole=False, with_log=True)
PEER = FeedType(whole=False, is_peer=True)
WHOLE_FEED = FeedType(whole=True)
WHOLE_FEED_OR_LOG = FeedType(whole=True, with_log=True)

after_option = click.option(
    "--after",
    metavar="CURSOR",
    type=offering(["start"]),
    help="Go on from a cursor that --json gave.  [default: start]",
)
feeds_file_option = click.option(
    "--file", metavar="F", type=FILE, help="One feed a line; - is stdin."
)
force_option = click.option(
    "--force", is_flag=True, help="Sign even though your feed may be longer elsewhere."
)
hops_option = click.option(
    "--hops", metavar="N", type=click.IntRange(0), help="Fetch feeds this far away.  [default: 2]"
)
logs_option = click.option(
    "--logs",
    metavar="PATTERN",
    type=Text(_all_logs),
    multiple=True,
    help="Also fetch named logs, such as 'sensor-*'.",
)
