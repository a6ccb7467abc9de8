"""Checking, explaining and mending what the node holds."""

import os
import re
import time

import click

from ebt_node.cli.app import TURN_SECONDS, App
from ebt_node.cli.command import command
from ebt_node.cli.output import count, size
from ebt_node.errors import HomeBusyError, InvalidInputError, StorageError
from ebt_node.node.feeds.forks import Fork
from ebt_node.node.maintenance.backups import Backup
from ebt_node.node.maintenance.restore import Restored
from ebt_node.node.node import Node
from ebt_node.storage.files.streams import name_of
from ebt_node.storage.files.text_files import json_values
from ebt_node.storage.keys import ids
from ebt_node.storage.repair.fsck import Damage
from ebt_node.web.operations import maintenance, network

_FEED_ID = re.compile(r"@[A-Za-z0-9+/]{43}=\.ed25519")


@command()
@click.argument("feed")
@click.option("--log", metavar="NAME", help="One of the feed's named logs.")
def explain(app: App, feed: str, log: str | None) -> None:
    """Say why a feed is, or is not, arriving, with a reason for each peer."""
    found = app.call(maintenance.explain, feed=feed, log=log)
    if app.out.as_json:
        app.out.result(found)
        return
    for sentence in found.summary:
        app.out.say(_FEED_ID.sub(lambda match: app.name(match[0]), sentence))
    for peer in found.peers:
        app.out.say("")
        app.out.say(app.name(peer.id))
        app.out.say(f"  {peer.reason}")
        if peer.last_level is not None:
            app.out.say(f"  Last level with it: {_when(peer.last_level)}.")
        if peer.error is not None and peer.error_at is not None:
            app.out.say(f"  Last error, {_when(peer.error_at)}: {peer.error}.")


@command()
@click.option("--check", metavar="FILE", help="Verify the proofs that `forks --json` printed.")
def forks(app: App, check: str | None) -> None:
    """List the feeds whose author signed two histories. With --json, also the proofs."""
    found = app.call(maintenance.forks) if check is None else _checked_forks(check)
    for fork in found:
        author, log = ids.split_key(fork.feed)
        name = author if check is not None or app.out.as_json else app.name(author)
        what = name if log is None else f"The log {log!r} of {name}"
        where = "at" if fork.exact else "at or before"
        verdict = "" if check is None else " The proof holds."
        app.out.result(fork, f"{what} has forked {where} sequence {fork.sequence}.{verdict}")
    if check is None:
        app.out.say("`ebt-node forks --json` prints the proofs." if found else "No fork is known.")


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
    _warn(app)


@command()
@click.argument("file")
def backup(app: App, file: str) -> None:
    """Copy all of the node but its secret to FILE, also while it runs."""
    if file == "-":
        raise click.UsageError("A backup cannot go to a pipe; name a file.")
    with app.out.progress("Copying"):
        done = app.call(maintenance.backup, os.path.realpath(file), app.out.advance)
    app.out.result(done, f"Wrote {_contents(done)} to {file} ({size(done.bytes)}).")
    app.out.note(f"The secret is not in the backup: keep a copy of {app.home.secret} too.")


@command()
@click.argument("file")
@click.option("--secret", metavar="FILE", help="The identity's secret, if the home has none.")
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
        _warn(app)
    else:
        app.out.note("A backup holds no secret: now run `ebt-node init --secret FILE`.")


@command()
@click.argument("feed")
@click.option("--log", metavar="NAME", help="Only this named log.")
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


def _checked_forks(file: str) -> list[Fork]:
    found = []
    for line, form in json_values(file, unwrap_arrays=True):
        try:
            found.append(Fork.check(form))
        except InvalidInputError as error:
            raise InvalidInputError(f"{name_of(file)}, line {line}: {error}") from None
    if not found:
        raise InvalidInputError(f"{name_of(file)} is empty; give what `forks --json` prints")
    return found


def _list_damage(app: App, damage: list[Damage]) -> None:
    for found in damage:
        app.out.say(f"Damage in {found}.")


def _warn(app: App) -> None:
    if app.home.secret.exists():
        for warning in app.call(network.status).warnings:
            app.out.note(f"Note: {warning}")


def _when(moment: float) -> str:
    age = time.time() - moment
    return (
        "just now" if abs(age) < 2 else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))
    )
