"""Who this node is."""

import os

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.parameters import FILE
from ebt_node.errors import StorageError
from ebt_node.storage.keys.identity import read_secret
from ebt_node.web.operations import reading


@command()
@click.option(
    "--secret", metavar="FILE", type=FILE, help="Restore the identity in this SSB secret file."
)
def init(app: App, secret: str | None) -> None:
    """Make an identity, or restore one. A home that has one keeps it."""
    from ebt_node.web.operations import network  # It is large, and `whoami` does without it.

    if secret is not None:
        app.options["secret"] = secret
    me = app.call(reading.init)
    if secret is not None and app.is_served() and read_secret(secret).id != me.id:
        raise StorageError(f"the home {app.home.path} already belongs to {me.id}; use another home")
    app.out.result(me, me.id)
    for warning in app.call(network.status).warnings:
        app.out.note(f"Note: {warning}")


@command()
def whoami(app: App) -> None:
    """Print this node's feed id. A new home gets its identity first."""
    is_made = os.path.exists(app.home.store) and os.path.exists(app.home.secret)
    me = app.call(reading.whoami if is_made else reading.init)
    app.out.result(me, me.id)
