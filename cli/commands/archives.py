"""Feeds in and out as files."""

import gzip
import os
from contextlib import ExitStack

import click

from ebt_node.cli import files
from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.cli.output import count, safe_json, without_empty
from ebt_node.cli.parameters import FEED, FILE
from ebt_node.errors import InvalidInputError
from ebt_node.node.maintenance.archive_export import GZIP_LEVEL
from ebt_node.storage.archive.outputs import Kind
from ebt_node.web.operations import archives


@command()
@click.argument("feeds", nargs=-1, metavar="[FEED]...", type=FEED)
@files.output_option(help="A file; F.gz is compressed.")
def export(app: App, feeds: tuple[str, ...], output: str) -> None:
    """Write feeds with their logs, or all that is held, as NDJSON."""
    records = 0
    if output != "-":
        app.call(archives.check_archive_target, file=os.path.realpath(output))
    with ExitStack() as stack:
        file = stack.enter_context(files.target(output, app.home, may_replace=Kind.ARCHIVE))
        write, on_screen = file.write, file.isatty()
        if output.endswith(".gz"):
            write = stack.enter_context(gzip.GzipFile("", "wb", GZIP_LEVEL, file)).write
        if not on_screen:
            stack.enter_context(app.out.progress("Exporting"))

        def keep(chunk: bytes) -> None:
            nonlocal records
            records += chunk.count(b"\n")
            write(safe_json(chunk) if on_screen else chunk)

        app.stream(archives.export_archive, keep, list(feeds), app.out.advance)
    if output != "-":
        app.out.result({"exported": records}, f"Wrote {count(records, 'record')} to {output}.")


@command("import")
@click.argument("file", type=FILE)
def import_(app: App, file: str) -> None:
    """Verify and store an archive or an SSB log. FILE may be - for stdin.

    Every good message is kept. Each other one is named with its line, and the status is then 1.
    """
    with files.source(file) as archive, app.out.progress("Importing"):
        done = app.call(archives.import_archive, archive, on_progress=app.out.advance)
    shown = done._asdict()
    del shown["problems"]
    app.out.result(
        without_empty(shown, "uncounted"),
        f"Imported {count(done.imported, 'message')};"
        f" {done.duplicates:,} already held, {done.rejected:,} rejected.",
    )
    if done.uncounted:
        raise InvalidInputError(
            "damage hid a part of the file, so more than the rejected records may be missing;"
            " all else was kept, so import a whole copy"
        )
    if done.rejected:
        raise InvalidInputError(
            f"rejected {count(done.rejected, 'record')} and kept the rest;"
            " mend the lines named above, then import again"
        )
