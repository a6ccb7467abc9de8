"""More tokens for the HTTP API."""

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command, common_options
from ebt_node.cli.output import when
from ebt_node.storage.files import text_files
from ebt_node.web.operations import tokens


@click.group()
@common_options
def token() -> None:
    """Give each app its own token for the HTTP API."""


@command("create", group=token)
@click.option("--read-only", is_flag=True, help="It may read feeds and logs, and change nothing.")
@click.option("--note", metavar="TEXT", help="A reminder of who has it, for `token list`.")
def create_token(app: App, read_only: bool, note: str | None) -> None:
    """Print a new token. It is shown only this once.

    Without --read-only, its holder can sign as you.
    """
    made = app.call(tokens.create_token, read_only, note)
    app.out.result(made, made.token)


@command("list", group=token)
def list_tokens(app: App) -> None:
    """List the tokens that were made. Their secrets are not kept."""
    found = app.call(tokens.tokens)
    for one in found:
        app.out.result(one)
    if not found:
        app.out.say("None but the one in the home's file `token`. Try `ebt-node token create`.")
        return
    rows = [
        (one.id, "read" if one.read_only else "read and write", when(one.created * 1000), one.note)
        for one in found
    ]
    app.out.table(("id", "may", "created", "note"), rows)


@command("revoke", group=token)
@click.argument("which", metavar="TOKEN")
def revoke_token(app: App, which: str) -> None:
    """End a token at once. TOKEN is its id, the token itself, or - for stdin."""
    app.call(tokens.revoke_token, text_files.read_text(which) if which == "-" else which)
    app.out.say("Revoked.")
