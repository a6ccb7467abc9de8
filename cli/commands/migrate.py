"""Moving in from an `.ssb` folder."""

import asyncio

import click

from ebt_node.cli.app import TURN_SECONDS, App
from ebt_node.cli.command import command
from ebt_node.cli.output import count
from ebt_node.cli.parameters import FOLDER
from ebt_node.errors import InvalidInputError
from ebt_node.node.maintenance.migrate import check_folder, prepare
from ebt_node.web.operations import migrate

# A damaged log can have a problem for each of a million records.
MAX_PROBLEMS_SHOWN = 50


@command("move-in")
@click.argument("folder", type=FOLDER)
def move_in(app: App, folder: str) -> None:
    """Take over the identity, feeds and blobs of an .ssb folder.

    Stop the old program first, and never start it again: two that sign with one key fork the
    feed. FOLDER is only read. All that is sound is kept; if anything is not, the status is 1.
    """
    path = check_folder(folder, app.home)
    asyncio.run(prepare(path, app.home, app.options.get("caps"), TURN_SECONDS))
    app.options["secret"] = path / "secret"
    problems = 0

    def on_problem(text: str) -> None:
        nonlocal problems
        problems += 1
        if problems <= MAX_PROBLEMS_SHOWN:
            app.out.note(text)

    with app.out.progress("Moving in"):
        done = app.call(migrate.move_in, str(path), on_problem, app.out.advance)
    if problems > MAX_PROBLEMS_SHOWN:
        app.out.note(f"and {problems - MAX_PROBLEMS_SHOWN:,} more problems")
    app.out.result(
        done,
        f"Moved in as {done.id}, with {count(done.imported, 'new message')}"
        f" and {count(done.blobs, 'blob')}.",
    )
    for note in done.notes:
        app.out.note(f"Note: {note}.")
    if done.held:
        app.out.note(
            "Publishing is held until a peer confirms that your feed is whole."
            " Next: `ebt-node serve`, or `ebt-node sync ADDRESS`."
        )
    if done.rejected or done.blobs_rejected:
        records = count(done.rejected, "record")
        if done.uncounted:
            records = f"the rest of the file or block at each tear, so {records} or more,"
        raise InvalidInputError(
            f"left out {records} and {count(done.blobs_rejected, 'blob')}, and kept all else;"
            " peers that hold them will supply them"
        )
