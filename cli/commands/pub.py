"""Invites, and other pubs."""

import time

import click

from ebt_node.cli.app import App
from ebt_node.cli.command import command, common_options
from ebt_node.cli.output import safe, when
from ebt_node.cli.parameters import OWN_LOG
from ebt_node.node.invites.host import DEFAULT_INVITE_DAYS
from ebt_node.storage.files import text_files
from ebt_node.web.operations import pub

_HELD = "Publishing is held until a peer confirms that your feed is whole"


@click.group()
@common_options
def invite() -> None:
    """Give out invites, or join a pub or a room with one."""


@command("create", group=invite)
@click.option("--uses", metavar="N", default=1, help="How many people may use it (1).")
@click.option(
    "--days",
    metavar="D",
    type=float,
    help=f"How long it lasts ({DEFAULT_INVITE_DAYS}); 0 is for ever.",
)
@click.option("--note", metavar="TEXT", help="A reminder for `invite list`. Never published.")
@click.option(
    "--share", metavar="LOG", type=OWN_LOG, multiple=True, help="Let whoever uses it read this log."
)
def create_invite(
    app: App, uses: int, days: float | None, note: str | None, share: tuple[str, ...]
) -> None:
    """Print a code that makes the running node follow whoever uses it.

    On a private network the code holds the network's key. With --json, the field `classic` is the
    code for other SSB programs.
    """
    lasts = DEFAULT_INVITE_DAYS if days is None else days
    made = app.call(pub.create_invite, uses, lasts, note, list(share))
    app.out.result(made, made.invite)


@command("use", group=invite)
@click.argument("code", metavar="CODE", nargs=-1, required=True)
def use_invite(app: App, code: tuple[str, ...]) -> None:
    """Join a pub: it follows you, and you follow it. CODE may be - for stdin.

    A private network's code also brings a new home onto that network, for good. A room's invite or
    link has the node attend that room.
    """
    joined = app.call(pub.use_invite, invite=_pasted(code))
    if joined.room:
        app.out.result(joined, f"Joined the room {joined.id}.")
        app.out.say("While `ebt-node serve` runs, `ebt-node rooms` shows who is there.")
        return
    app.out.result(joined, f"Joined {app.name(joined.id)}.")
    for sentence in joined.notes:
        app.out.note(sentence)
    for log in joined.logs:
        app.out.say(f"You fetch its log {safe(log)}, and may read it.")
    for relay in joined.relays:
        app.out.say(f"It names the relay {safe(relay)}")
    if joined.notes or joined.logs:
        app.out.say(f"To let it read a log of yours: `ebt-node share LOG {joined.id}`.")
    if not joined.following:
        app.out.note(f"{_HELD}, so you do not follow the pub yet. Then use this code again.")
    if not app.is_served():
        app.out.say(f"Next: `ebt-node serve`, or `ebt-node sync '{joined.address}'`.")


@command("list", group=invite)
def list_invites(app: App) -> None:
    """List the invites given out. Their codes are not kept."""
    found = app.call(pub.invites)
    for given in found:
        app.out.result(given)
    if not found:
        app.out.say("No invites. With `ebt-node serve` running, try `ebt-node invite create`.")
        return
    rows = [
        (
            given.id,
            "open" if given.is_open(time.time()) else "closed",
            given.used,
            given.uses,
            "never" if given.expires is None else when(given.expires * 1000),
            ", ".join(given.share),
            given.note,
        )
        for given in found
    ]
    app.out.table(("invite", "state", "used", "uses", "expires", "shares", "note"), rows)


@command("revoke", group=invite)
@click.argument("which", metavar="INVITE", nargs=-1, required=True)
def revoke_invite(app: App, which: tuple[str, ...]) -> None:
    """Close an invite, given its id or its code."""
    app.call(pub.revoke_invite, invite=_pasted(which))
    app.out.say("Revoked. Whoever has used it is still followed.")


def _pasted(words: tuple[str, ...]) -> str:
    """A wrapped code reaches us as several words, and a usage error would print the rest."""
    return text_files.read_text("-") if words == ("-",) else " ".join(words)


@command()
def pubs(app: App) -> None:
    """List the pubs that the feeds you fetch have named."""
    found = app.call(pub.pubs)
    for known in found:
        app.out.result(known)
    if found:
        rows = [(p.address, app.bare_name(p.id), p.named_by, p.hops) for p in found]
        app.out.table(("address", "name", "named by", "hops"), rows)
    else:
        app.out.say("No feed that you fetch has named a pub.")
