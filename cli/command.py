"""Declares a command: it takes the options common to all, and gets an `App` first.

A subject has a module in `ebt_node.web.operations`, one in `ebt_node.cli.commands`, and a line
in `ebt_node.cli.main.SUBJECTS`. Its commands are plain functions that call its operations:

    @command()
    @click.argument("address")
    def connect(app: App, address: str) -> None:
        peer = app.call(network.connect, address=address)
        app.out.result(peer, f"Connected to {app.name(peer.id)}.")

To fail, raise an `EbtError`. A feed, a log or a file takes its type from `ebt_node.cli.parameters`.
"""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ebt_node.cli.parameters import FOLDER, FeedType, texts_in
from ebt_node.errors import EbtError, InvalidInputError

if TYPE_CHECKING:
    from ebt_node.cli.app import App

Target = TypeVar("Target", bound=Callable[..., Any])

# A shell that wants completions sets this. click fixes its form.
COMPLETION_VARIABLE = "_EBT_NODE_COMPLETE"

_WHOLE_FEED = "FEED is a whole id, @KEY.ed25519, as `ebt-node whoami` prints it, or `me`."
_ANY_FEED = (
    "FEED is an id, `me`, or a name or short id that fits only one, as in 'Ann (@10CzibMf)'."
)
_ADDRESS = "ADDRESS is what the peer's `ebt-node serve` prints: 'net:HOST:PORT~shs:KEY'."


def common_options(target: Target) -> Target:
    """They may stand before or after the command's name, so they are kept in the context."""
    options = [
        ("--json", None, "Print one JSON value a line, and nothing else."),
        ("--caps", "KEY", "The network's key.  [default: SSB's main network]"),
        ("--home", "DIR", "The node's folder.  [default: EBT_NODE_HOME, or your data folder]"),
    ]
    for flag, metavar, text in options:
        click.option(
            flag,
            metavar=metavar,
            type=FOLDER if metavar == "DIR" else None,
            is_flag=not metavar,
            help=text,
            expose_value=False,
            callback=_keep,
        )(target)
    return target


def command(
    name: str | None = None,
    *,
    group: click.Group | None = None,
    cls: type[click.Command] = click.Command,
) -> Callable[[Callable[..., None]], click.Command]:
    """Use it as `click.command`. With `group`, it is a subcommand, as in `invite create`."""

    def declare(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def run(**arguments: Any) -> None:
            from ebt_node.cli.app import App
            from ebt_node.cli.log_output import logging_to_stderr
            from ebt_node.cli.output import Output
            from ebt_node.cli.signals import drop_output
            from ebt_node.config.settings import Logging
            from ebt_node.storage.files.home import Home, default_home

            common = click.get_current_context().meta
            home = Home.at(common.get("home") or default_home())
            options = {"caps": common["caps"]} if "caps" in common else {}
            app = App(home, Output(as_json="json" in common), options)
            with logging_to_stderr(Logging(level="error")), closing(app):
                try:
                    _run_with_feeds(function, app, arguments)
                except BrokenPipeError:
                    if app.only_prints:
                        raise
                    drop_output()
                    raise EbtError(
                        "the output was closed before the command ended; see what it has done"
                        " before you run it again"
                    ) from None

        declared: click.Command = (group.command if group else click.command)(name, cls=cls)(run)
        terms = dict.fromkeys(map(_explanation, declared.params))
        declared.epilog = " ".join(filter(None, terms)) or None
        return common_options(declared)

    return declare


def _run_with_feeds(function: Callable[..., None], app: "App", arguments: dict[str, Any]) -> None:
    from ebt_node.storage.keys.ids import is_feed_id

    types = {
        str(parameter.name): parameter.type
        for parameter in click.get_current_context().command.params
        if isinstance(parameter.type, FeedType)
    }
    given = (text for name in types for text in texts_in(arguments[name]))
    if all(text == "me" or is_feed_id(text) for text in given):  # As usual, so it loads no more.
        return function(app, **arguments)
    from ebt_node.cli.feed_arguments import FeedArguments

    feeds = FeedArguments(app, types, arguments)
    resolved = feeds.resolved()
    try:
        function(app, **resolved)
    except InvalidInputError as error:
        raise feeds.refusal() or error from None


def _explanation(parameter: click.Parameter) -> str | None:
    if isinstance(kind := parameter.type, FeedType):
        return (_WHOLE_FEED if kind.whole else _ANY_FEED) + " FEED/NAME is a log." * kind.with_log
    return _ADDRESS if parameter.name == "address" else None


def _keep(context: click.Context, option: click.Parameter, value: object) -> None:
    if value == "":  # An unset shell variable must not select the default home or network.
        raise click.BadParameter("it is empty")
    if value:
        context.meta[str(option.name)] = value
