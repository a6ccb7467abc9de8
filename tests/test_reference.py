"""The reference shows every command, route, setting and method, and nothing that is not there."""

import builtins
import inspect
import re
import shlex
from fractions import Fraction

import click
import pytest

import ebt_node
from ebt_node import Node
from ebt_node.cli.commands.serve import DEFAULT_LISTEN
from ebt_node.web import openapi, server
from tests.compatibility.surface import every_command, every_setting
from tests.support.manual import FENCED, PAGES, ROOT

COMMANDS = dict(every_command())
SETTINGS = dict(every_setting())
# `serve` supplies these, since a `Node` listens nowhere by default.
DEFAULTS_OF_SERVE = {
    "listen": DEFAULT_LISTEN,
    "http": f"{server.DEFAULT_HOST}:{server.DEFAULT_PORT}",
}
DEFAULTS_IN_WORDS = {
    "caps": "SSB's main network",
    "allow": "everyone",
    "disk_reserve": "1 GiB, or a tenth of a smaller disk",
    "topics.scoring.colocation_exempt": "local networks",
}
# The tables that each router's page describes.
PARAMETERS = {
    "gossipsub": ("topics.gossipsub.", "topics.scoring.", "topics.scoring.default_topic."),
    "episub": ("topics.episub.", "topics.membership."),
}
# The guide to pubs defines `pub` as the command, run by the pub's user.
COMMAND_START = re.compile(r"(?:^|[|&;(]|\w=\S* )\s*(?:\S*/bin/)?(?:ebt-node|pub) +", re.M)
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def prose(page):
    return FENCED.sub("", (ROOT / "docs" / page).read_text())


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def rows(text):
    """The cells of each table row that starts with code."""
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| `")]


def section(text, heading):
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def options_of(command):
    options = [*command.params, command.get_help_option(click.Context(command))]
    return {
        flag: option
        for option in options
        if isinstance(option, click.Option)
        for flag in (*option.opts, *option.secondary_opts)
    }


def command_of(words):
    """The command that these arguments of `ebt-node` name. Fails on an unknown name or flag."""
    path, words = "ebt-node", iter(words)
    for word in words:
        if re.match(r"--?[a-z]", word):
            flag, has_value, _ = word.partition("=")
            option = options_of(COMMANDS[path]).get(flag)
            assert option, f"`{path}` has no flag {flag}"
            if not option.is_flag and not has_value:
                next(words, None)
        elif isinstance(COMMANDS[path], click.Group):
            path += f" {word}"
            assert path in COMMANDS, f"there is no command `{path}`"
    return path


def command_lines(script):
    """The arguments of each `ebt-node` that a shell script runs."""
    script = script.replace("\\\n", " ")
    for start in COMMAND_START.finditer(script):
        lexer = shlex.shlex(script[start.end() :], posix=True, punctuation_chars="();<>|&\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " ", True, ""
        words = []
        for word in lexer:
            if word and word[0] in "#();<>|&\n":
                break
            words.append(word)
        yield words


def test_the_page_of_commands_has_every_command():
    shown = [span for row in rows(prose("reference/cli.md")) for span in spans(row[0])]
    runnable = {path for path, command in COMMANDS.items() if not isinstance(command, click.Group)}
    assert {command_of(span.split()) for span in shown} == runnable


def test_every_flag_on_the_page_of_commands_exists():
    for line in prose("reference/cli.md").splitlines():
        # A flag in a table belongs to the commands of its row.
        paths = [command_of(span.split()) for row in rows(line) for span in spans(row[0])]
        flags = {flag for path in paths or COMMANDS for flag in options_of(COMMANDS[path])}
        for words in map(str.split, spans(line)):
            if words[0].startswith("--"):
                assert words[0] in flags, line
            elif words[0] != "ebt-node" and any(word.startswith("--") for word in words):
                command_of(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_flags_in_shell_examples_exist(page):
    for kind, script in FENCED.findall(page.read_text()):
        if kind == "sh":
            for words in command_lines(script):
                command_of(words)


def test_commands_are_found_wherever_a_script_runs_them():
    script = """ID=$(ebt-node whoami)  # Ann's
        tail f | A=b ebt-node append log \\\n --file - > out
        /opt/bin/ebt-node publish "a --b\n c" && systemctl reload ebt-node now\n"""
    assert list(command_lines(script)) == [
        ["whoami"],
        ["append", "log", "--file", "-"],
        ["publish", "a --b\n c"],
    ]


def test_the_page_on_http_has_every_route_and_no_other():
    paths = openapi.document()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    text = prose("reference/http.md")
    shown = {span for row in rows(section(text, "Routes")) for span in spans(row[0])}
    assert shown == {*routes, "GET /"}
    assert {span for span in spans(text) if span.startswith("/")} <= set(paths)


def defaults_in(text):
    """A row may have several keys, with a default for each or one for all."""
    for keys, defaults, *_ in rows(text):
        keys = spans(keys)
        defaults = re.split("[;,] ", defaults) if len(keys) > 1 else [defaults]
        yield from zip(keys, defaults * len(keys) if len(defaults) == 1 else defaults, strict=True)


def documented_settings():
    text = section(prose("reference/configuration.md"), "Settings")
    top, *tables = re.split(r"^### `\[(.+)\]`$", text, flags=re.M)
    yield from defaults_in(top)
    for table, text in zip(tables[::2], tables[1::2], strict=True):
        yield from ((f"{table}.{key}", default) for key, default in defaults_in(text))
    for page, tables in PARAMETERS.items():
        for name, default in defaults_in(section(prose(f"internals/{page}.md"), "Parameters")):
            # These pages also name a table, and two keys of `[topics]` that they share.
            if name not in ("default_topic", "message_id"):
                keys = [table + name for table in (*tables, "topics.")]
                yield next((key for key in keys if key in SETTINGS), keys[0]), default


def test_every_setting_is_shown_and_no_other():
    assert {key for key, _ in documented_settings()} == set(SETTINGS)


def test_every_setting_is_shown_with_its_default():
    for key, shown in documented_settings():
        default = (SETTINGS | DEFAULTS_OF_SERVE)[key]
        if key in DEFAULTS_IN_WORDS:
            assert shown == DEFAULTS_IN_WORDS[key], key
        elif isinstance(default, bool):
            assert shown == str(default).lower(), key
        elif isinstance(default, int | float):
            number, _, unit = shown.replace(",", "").partition(" ")
            assert float(Fraction(number)) * UNITS[unit] == default, key
        else:
            assert shown.strip("`") == (default or "none"), key


def test_the_page_on_the_library_has_every_member_of_a_node_and_no_other():
    text = prose("reference/library.md")
    in_tables = " ".join(row[0] for row in rows(text))
    shown = {*re.findall(r"`(\w+)\(", in_tables), *re.findall(r"\b[Nn]ode\.(\w+)", text)}
    assert shown == {name for name in dir(Node) if not name.startswith("_")}


def test_the_parameters_of_methods_are_shown_with_their_defaults():
    in_tables = " ".join(row[0] for row in rows(prose("reference/library.md")))
    for method, listed in re.findall(r"`(\w+)\(([^`]+)\)`", in_tables):
        parameters = inspect.signature(getattr(Node, method)).parameters
        for shown in listed.split(", "):
            name, _, default = shown.lstrip("*").partition("=")
            assert name in parameters, method
            if default not in ("", "…"):
                assert default == repr(parameters[name].default), method


def test_every_option_of_a_node_is_shown_and_no_other():
    table = rows(section(prose("reference/library.md"), "Opening a node"))
    shown = {span.partition("=")[0] for row in table for span in spans(row[0])}
    assert {"home", *shown} == set(inspect.signature(Node).parameters)


def test_every_class_on_the_page_on_the_library_exists():
    shown = set(re.findall(r"`([A-Z][a-z]\w+)[`(.]", prose("reference/library.md")))
    assert shown - {*ebt_node.__all__, *dir(builtins)} == set()
