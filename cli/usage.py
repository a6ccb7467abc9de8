"""Puts a usage error on one line, with what a mistyped word may have been meant to be."""

import click

from ebt_node.spelling import closest


def in_one_line(error: click.UsageError) -> str:
    where = error.ctx.command_path if error.ctx else "ebt-node"
    # click's own suggestions miss commands that load late, and count a flag's dashes as likeness.
    if error.ctx and isinstance(error, click.NoSuchCommand):
        text = _with_guess(error.message, _command_meant(error.command_name, error.ctx))
    elif error.ctx and isinstance(error, click.NoSuchOption):
        text = _with_guess(error.message, closest(error.option_name, _flags(error.ctx)))
    else:
        text = error.format_message()
    return f"{' '.join(text.split())} See `{where} --help`."


def _command_meant(word: str, context: click.Context) -> str | None:
    group = context.command
    commands = group.list_commands(context) if isinstance(group, click.Group) else []
    # As in `ebt-node help`.
    return f"--{word}" if f"--{word}" in _flags(context) else closest(word, commands)


def _flags(context: click.Context) -> list[str]:
    parameters = context.command.get_params(context)
    spellings = (flag for one in parameters for flag in (*one.opts, *one.secondary_opts))
    return [flag for flag in spellings if flag.startswith("--")]


def _with_guess(message: str, meant: str | None) -> str:
    return f"{message} Did you mean {meant!r}?" if meant else message
