"""Reading what the node holds."""

from ebt_node.cli.app import App
from ebt_node.cli.command import command
from ebt_node.storage import ids
from ebt_node.web.operations import reading


@command()
def clock(app: App) -> None:
    """Show the head of every feed and log held."""
    heads = app.call(reading.clock)
    app.out.result(heads)
    if not heads:
        app.out.say("Nothing is held yet. Try `ebt-node publish hello`.")
    elif not app.out.as_json:
        keys = ((*ids.split_key(key), sequence) for key, sequence in sorted(heads.items()))
        rows = [(feed, app.names.get(feed, ""), log or "", head) for feed, log, head in keys]
        app.out.table(("feed", "name", "log", "sequence"), rows)
