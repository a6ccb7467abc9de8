"""Checking, mending, copying and deleting what the node holds."""

import os

import click

from ebt_node.cli.app import TURN_SECONDS, App
from ebt_node.cli.command import command
from ebt_node.cli.output import count, size
from ebt_node.cli.parameters import FILE, LOG, WHOLE_FEED_OR_LOG
from ebt_node.errors import HomeBusyError, StorageError
from ebt_node.node.maintenance.backups import Backup
from ebt_node.node.maintenance.restore import Restored
from ebt_node.node.node import Node
from ebt_node.storage.repair.fsck import Damage
from ebt_node.web.operations import maintenance, network


@command()
@click.option("--repair", is_flag=True, help="Drop what is damaged, so that it is fetched again.")
def verify(app: App, repair: bool) -> None:
    """Check every checksum, signature, chain and index of the store, and every blob."""
    with app.out.progress("Verifying"):
        if repair and app.is_served():
            done = app.call(maintenance.verify, repair=True, on_progress=app.out.advance)
        else:  # No node is opened, since the store may be too damaged for that.
            checking = _unopened(app).verify(repair=repair, on_progress=app.out.advance)
            done = app.run(checking)
    _list_damage(app, done.damage)
    for feed in done.unchecked:
        app.out.note(f"{feed} was not checked: this program lacks its feed format.")
    sound = f"{count(done.messages, 'message')} in {count(done.feeds, 'feed')}"
    if not done.ok:
        app.out.result(done)
        raise StorageError("the store is damaged; run `ebt-node verify --repair`")
    if not done.damage:
        app.out.result(done, f"The store is sound: {sound}.")
        return
    app.out.result(done, f"Repaired, and kept {sound}. Peers will send the rest at the next sync.")
    if done.set_aside:
        app.out.say(f"The damaged file is now {done.set_aside}.")
    if done.rescued:
        app.out.say(
            f"What lay beyond the damage, and may be the only copy, is in {done.rescued}."
            " If no peer holds it, import that file once the gap is filled."
        )
    _show_warnings(app)


@command()
@click.argument("file", type=FILE)
def backup(app: App, file: str) -> None:
    """Copy all of the node but its secret to FILE, also while it runs."""
    if file == "-":
        raise click.UsageError("A backup cannot go to a pipe; name a file.")
    with app.out.progress("Copying"):
        done = app.call(maintenance.backup, os.path.realpath(file), app.out.advance)
    app.out.result(done, f"Wrote {_contents(done)} to {file} ({size(done.bytes)}).")
    app.out.note(f"The secret is not in the backup: keep a copy of {app.home.secret} too.")


@command()
@click.argument("file", type=FILE)
@click.option(
    "--secret", metavar="FILE", type=FILE, help="The identity's secret, if the home has none."
)
@click.option("--repair", is_flag=True, help="Take the sound part of a damaged backup.")
def restore(app: App, file: str, secret: str | None, repair: bool) -> None:
    """Verify a backup and put it back. The present store is kept beside it."""
    if app.is_served():
        raise HomeBusyError(f"a node is running in {app.home.path}; stop it, then restore")
    with app.out.progress("Restoring"):
        node = _unopened(app, secret)
        done = app.run(node.restore(file, repair=repair, on_progress=app.out.advance))
    _list_damage(app, done.damage)
    app.out.result(done, f"Restored {_contents(done)} for {done.id}.")
    if done.set_aside:
        app.out.say(f"The former store is now {done.set_aside}; `restore` takes it too.")
    for note in done.notes:
        app.out.note(note)
    if done.has_secret:
        _show_warnings(app)
    else:
        app.out.note("A backup holds no secret: now run `ebt-node init --secret FILE`.")


@command()
@click.argument("feed", type=WHOLE_FEED_OR_LOG)
@click.option("--log", metavar="NAME", type=LOG, help="Only this named log.")
def forget(app: App, feed: str, log: str | None) -> None:
    """Delete a feed with its logs and blobs, and free the space."""
    done = app.call(maintenance.forget, feed=feed, log=log)
    blobs = f" and {count(done.blobs, 'blob')} ({size(done.blob_bytes)})" if done.blobs else ""
    app.out.result(done, f"Deleted {count(done.messages, 'message')} ({size(done.bytes)}){blobs}.")
    if done.wanted:
        app.out.note("It is within your hops, so it will come back; unfollow or block its author.")


def _unopened(app: App, secret: str | None = None) -> Node:
    return Node(app.home.path, secret=secret, wait=TURN_SECONDS, **app.options)


def _contents(done: Backup | Restored) -> str:
    blobs = f" and {count(done.blobs, 'blob')}" if done.blobs else ""
    return count(done.messages, "message") + blobs


def _list_damage(app: App, damage: list[Damage]) -> None:
    for found in damage:
        app.out.say(f"Damage in {found}.")


def _show_warnings(app: App) -> None:
    if app.home.secret.exists():
        for warning in app.call(network.status).warnings:
            app.out.note(f"Note: {warning}")
