"""Blobs and attachments."""

import sys

import click

from ebt_node.cli import files
from ebt_node.cli.app import App
from ebt_node.cli.command import command, common_options
from ebt_node.cli.output import count, size
from ebt_node.cli.parameters import FILE
from ebt_node.netproto.ssb.blobs import blob_id, parse_attachment_id, parse_blob_id
from ebt_node.storage.keys import ids
from ebt_node.web.operations import blobs


@click.group()
@common_options
def blob() -> None:
    """Store and fetch the files that messages name, and attachments."""


@command("add", group=blob)
@click.argument("file", type=FILE)
def add_blob(app: App, file: str) -> None:
    """Store a file, and print the id to put in a message. FILE may be - for stdin."""
    with files.source(file) as data:
        added = app.call(blobs.add_blob, data=data)
    app.out.result(added, added.id)


@command("get", group=blob)
@click.argument("id")
@files.output_option(help="A file.  [default: stdout]")
@click.option("--timeout", metavar="S", default=30.0, help="Ask peers for this long (30).")
def get_blob(app: App, id: str, output: str, timeout: float) -> None:
    """Write out a blob or an attachment. A running node asks its peers if need be."""
    if output == "-" and sys.stdout.isatty() and not app.out.as_json:
        raise click.UsageError("A blob could garble the terminal; give --output, or a pipe.")
    attachment, sizes = parse_attachment_id(id), list[int]()
    id = attachment[1] if attachment else blob_id(parse_blob_id(id))
    if output == "-" and app.out.as_json:
        pieces: list[bytes] = []
        app.stream(blobs.get_blob, pieces.append, id, timeout)
        data = b"".join(pieces)
        app.out.result({"id": id, "size": len(data), "data": ids.to_base64(data)})
        return
    with files.target(output, app.home) as file:
        app.stream(blobs.get_blob, lambda piece: sizes.append(file.write(piece)), id, timeout)
    if output != "-":
        app.out.result({"id": id, "size": sum(sizes)}, f"Wrote {size(sum(sizes))} to {output}.")


@command("list", group=blob)
def list_blobs(app: App) -> None:
    """List the blobs held, and why each is."""
    found = app.call(blobs.blobs)
    for held in found:
        app.out.result(held)
    if found:
        rows = [(held.id, size(held.size), held.reason) for held in found]
        app.out.table(("blob", "size", "reason"), rows)
    else:
        app.out.say("No blobs are held. Try `ebt-node blob add FILE`.")


@command("gc", group=blob)
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
def gc_blobs(app: App, dry_run: bool) -> None:
    """Delete the blobs that nothing held names and nobody added by hand."""
    freed = app.call(blobs.gc_blobs, dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    app.out.result(freed, f"{verb} {count(freed.blobs, 'blob')} ({size(freed.bytes)}).")


@command("remove", group=blob)
@click.argument("id")
def remove_blob(app: App, id: str) -> None:
    """Delete a blob."""
    app.call(blobs.remove_blob, id=id)
    app.out.say("Removed.")
