"""The `ebt-node` command: finds a command by its name, and turns each failure into one line."""

import atexit
import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from ebt_node.cli import signals
from ebt_node.cli.command import COMPLETION_VARIABLE, common_options
from ebt_node.cli.output import safe
from ebt_node.errors import EbtError

OBJECTS_A_COLLECTION = 20_000

# The heading in the help, the module under `ebt_node.cli`, and the commands that it declares.
# A module loads only when one of its commands runs, or for the help.
SUBJECTS = (
    ("Start", "demo", "demo"),
    ("Start", "commands.identity", "init whoami"),
    ("Start", "commands.serve", "serve dashboard"),
    ("Start", "commands.tokens", "token"),
    ("Start", "completion", "completion"),
    ("Write", "commands.publishing", "publish append follow unfollow block unblock request"),
    ("Logs", "commands.sharing", "logs share unshare"),
    ("Logs", "commands.retention", "retain trim"),
    ("Read", "commands.reading", "read changes get clock"),
    ("Peers", "commands.network", "sync connect disconnect peers rooms status"),
    ("Topics", "commands.topics", "subscribe broadcast topics"),
    ("Pub", "commands.migrate", "move-in"),
    ("Pub", "commands.pub", "invite pubs"),
    ("Pub", "commands.blobs", "blob"),
    ("Pub", "commands.private", "private"),
    ("Archives", "commands.archives", "export import"),
    ("Maintenance", "commands.diagnosis", "explain forks"),
    ("Maintenance", "commands.maintenance", "verify backup restore forget"),
    ("Study", "sim", "sim"),
    ("Study", "pipeline", "pipeline"),
)


class _Commands(click.Group):
    """The top-level commands, each of which loads only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for _, _, names in SUBJECTS for name in names.split()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for _, module, names in SUBJECTS:
            if cmd_name in names.split():
                members = vars(import_module(f"ebt_node.cli.{module}")).values()
                commands = (member for member in members if isinstance(member, click.Command))
                return next(command for command in commands if command.name == cmd_name)
        return None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] == "serve":  # It has yet to read the settings that SIGHUP would reload.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        width = max(map(len, self.list_commands(ctx)))
        for heading, _, names in SUBJECTS:
            for name in names.split():
                if (command := self.get_command(ctx, name)) is not None:
                    row = name.ljust(width), command.get_short_help_str(100)
                    sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ebt-node", message="ebt-node %(version)s")
@common_options
def root() -> None:
    """Replicates signed append-only logs and live topics between peers.

    Start with `ebt-node demo`, or with `ebt-node publish hello` and then `ebt-node serve`.
    """


def main() -> NoReturn:
    # A fifth of a short command's time would go to collecting garbage as it loads and as it ends.
    gc.set_threshold(OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115  It is None if closed.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        signals.install()
        if instruction := os.environ.get(COMPLETION_VARIABLE):
            from ebt_node.cli.completion import answer

            sys.exit(answer(root, instruction))
        with root.make_context("ebt-node", sys.argv[1:]) as context:
            root.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        from ebt_node.cli.usage import in_one_line

        _fail(in_one_line(error), 2)
    except click.ClickException as error:
        _fail(error.format_message())
    except EbtError as error:
        _fail(str(error))
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        signals.drop_output()
    except OSError as error:
        signals.drop_output()
        _fail(f"{error.filename or 'cannot go on'}: {error.strerror or error}")
    except (KeyboardInterrupt, click.Abort):
        signals.die()
    except Exception as error:
        if os.environ.get("EBT_NODE_DEBUG"):
            raise
        _fail(f"unexpected {error!r}; this is a bug, and EBT_NODE_DEBUG=1 shows where")
    finally:
        signals.uninstall()
    sys.exit(0)


def _fail(text: str, status: int = 1) -> NoReturn:
    print(f"ebt-node: {safe(text)}", file=sys.stderr)
    sys.exit(status)
