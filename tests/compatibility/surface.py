"""Lists all that users may rely on, a fact a line. Run as a module, it records the new lines."""

import dataclasses
import inspect
from pathlib import Path
from typing import get_type_hints

import click

import ebt_node
from ebt_node import pipeline
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.broadcast.gossipsub.settings import GossipSettings, Scoring
from ebt_node.cli.main import root
from ebt_node.config.pubsub_settings import TopicsTable
from ebt_node.config.settings import Config
from ebt_node.pipeline.schemas import TABLES
from ebt_node.web import openapi

FILE = Path(__file__).with_name("surface.txt")
RECORD = ".venv/bin/python -m tests.compatibility.surface"
COMMON_FLAGS = ("--home", "--json", "--caps")

# The config's tables that are checked by the part that uses them, and the fields that are no keys.
_TABLES = {
    "topics": (TopicsTable, ()),
    "topics.gossipsub": (GossipSettings, ("message_id", "max_data_bytes", "scoring")),
    "topics.episub": (EpisubSettings, ("message_id", "max_data_bytes", "membership")),
    "topics.scoring": (Scoring, ()),
}


def present():
    lines = {*_library(), *_commands(), *_routes()}
    lines |= {f"setting {key}" for key, _ in every_setting()}
    for table, layout in TABLES.items():
        lines |= {f"lake {table}.{column.name}: {column.type}" for column in layout.schema}
    return lines


def recorded():
    return set(FILE.read_text().splitlines()) if FILE.exists() else set()


def every_command(command=root, path="ebt-node"):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from every_command(command.get_command(context, name), f"{path} {name}")


def every_setting(table=Config, prefix="", no_keys=()):
    """Each key of `config.toml`, with its default."""
    defaults = table()
    for name, kind in get_type_hints(table).items():
        key = prefix + name
        if name in no_keys:
            continue
        if key in _TABLES:
            yield from every_setting(_TABLES[key][0], f"{key}.", _TABLES[key][1])
        elif dataclasses.is_dataclass(kind):
            yield from every_setting(kind, f"{key}.")
        else:
            yield key, getattr(defaults, name)


def _library():
    for name in ebt_node.__all__:
        yield from _class(name, getattr(ebt_node, name))
    for name in pipeline.__all__:
        function = getattr(pipeline, name)
        yield from _function(f"pipeline.{name}", function)
        if dataclasses.is_dataclass(result := inspect.signature(function).return_annotation):
            yield from _class(f"pipeline.{name}()", result)


def _class(name, kind):
    if issubclass(kind, Exception):
        bases = (base.__name__ for base in kind.__mro__[1:-2])
        yield from (f"library {name} is a kind of {base}" for base in bases)
        return
    fields = []
    if issubclass(kind, tuple):  # Apps unpack it, so it cannot grow.
        fields = kind._fields
        yield f"library {name} is the tuple ({', '.join(fields)})"
    elif dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
        yield from (f"library {name}.{field}" for field in fields if not field.startswith("_"))
    elif kind in (ebt_node.Node, ebt_node.Replicator):
        yield from _function(name, kind)
    for member, value in inspect.getmembers(kind):
        is_inherited = hasattr(str if issubclass(kind, str) else tuple, member)
        if member.startswith("_") or member in fields or is_inherited:
            continue
        if callable(value):
            yield from _function(f"{name}.{member}", value)
        else:
            yield f"library {name}.{member}"


def _function(name, function):
    """An optional keyword has its own line, since adding one breaks no caller."""
    fixed = []
    for given in inspect.signature(function).parameters.values():
        if inspect.isfunction(given.default):
            given = given.replace(default=None)
        text = str(given.replace(annotation=given.empty))
        if given.kind is given.KEYWORD_ONLY and given.default is not given.empty:
            yield f"library {name}(..., {text})"
        elif given.name != "self":
            fixed.append(f"{text}=" if given.kind is given.KEYWORD_ONLY else text)
    awaited = ", awaited" if inspect.iscoroutinefunction(function) else ""
    yield f"library {name}({', '.join(fixed)}){awaited}"


def _commands():
    for path, command in every_command():
        context = click.Context(command)
        arguments = [given for given in command.params if isinstance(given, click.Argument)]
        yield " ".join(["command", path, *(given.make_metavar(context) for given in arguments)])
        for option in command.params:
            if option in arguments or option.opts[0] in COMMON_FLAGS:
                continue
            default = option.default if type(option.default) in (int, float, str) else None
            traits = [
                "" if option.is_flag else "VALUE",
                "(repeats)" * option.multiple,
                "(required)" * option.required,
                "" if default is None else f"(default {default})",
            ]
            for flag in (*option.opts, *option.secondary_opts):
                yield " ".join(filter(None, ["command", path, flag, *traits]))


def _routes():
    document = openapi.document()
    for path, methods in document["paths"].items():
        for method, described in methods.items():
            route = f"http {method.upper()} {path}"
            yield f"{route} is called {described['operationId']}"
            for given in described.get("parameters", ()):
                yield _field(f"{route} takes ?", given["name"], given["schema"], given["required"])
            for content in described.get("requestBody", {}).get("content", {}).values():
                body = content["schema"]
                yield from _fields(f"{route} takes ", body) or [f"{route} takes {_type(body)}"]
            for status, answer in described["responses"].items():
                forms = [
                    _type(content["schema"]) if content else media
                    for media, content in answer.get("content", {}).items()
                ]
                if status != "default":
                    yield " ".join([route, "gives", status, *forms])
    for name, record in document["components"]["schemas"].items():
        for field, schema in record["properties"].items():
            yield f"json {name}.{field}: {_type(schema)}"


def _fields(prefix, record):
    fields = record.get("properties", {}).items()
    return [_field(prefix, name, schema, name in record["required"]) for name, schema in fields]


def _field(prefix, name, schema, required):
    default = f" (default {schema['default']})" if "default" in schema else ""
    return f"{prefix}{name}: {_type(schema)}{' (required)' * required}{default}"


def _type(schema):
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "items" in schema:
        return f"[{_type(schema['items'])}]"
    return schema.get("$ref", schema.get("type", "any")).rpartition("/")[2]


if __name__ == "__main__":
    added = present() - recorded()
    FILE.write_text("".join(f"{line}\n" for line in sorted(recorded() | added)))
    print(f"Added {len(added)} lines to {FILE.name}.")
