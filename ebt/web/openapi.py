"""The OpenAPI document, written from the operations' own definitions."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any, TypedDict, get_origin

from ebt_node.web import events, schema
from ebt_node.web.operation import CURSOR_HEADER, WARNING_HEADER, AnyOperation, Page, Parameter
from ebt_node.web.operations import every_operation
from ebt_node.web.operations.blobs import get_blob
from ebt_node.web.roles import Role

Json = dict[str, Any]

# What a route asks of a token. A browser's session is no part of the API.
_ROLE_NAMES = {
    Role.DASHBOARD: "read",
    Role.READ_ONLY: "read",
    Role.READ_WRITE: "write",
    Role.OWNER: "owner",
}
_PAGE_HEADERS = {
    "Link": "The next page, if there is one.",
    CURSOR_HEADER: "For changes, the `after` with which to go on, also when the page is empty.",
    WARNING_HEADER: "A JSON string, if entries were left out for want of a key.",
}


class Problem(TypedDict):
    code: str
    message: str


class Error(TypedDict):
    error: Problem


@cache
def document() -> Json:
    named: Json = {}
    failure = {"description": "A refusal.", "content": _json(schema.describe(Error, named))}
    paths: dict[str, Json] = {
        "/healthz": {"get": _plain("health", "Whether the node runs.", "application/json")},
        "/metrics": {"get": _plain("metrics", "Figures for Prometheus.", "text/plain")},
        "/openapi.json": {"get": _plain("openapi", "This document.", "application/json")},
        "/api/events": {"get": _events(named)},
    }
    paths["/healthz"]["get"]["security"] = []
    for found in every_operation().values():
        if found.is_public:
            paths.setdefault(found.path, {})[found.method.lower()] = _describe(found, named)
    paths[get_blob.path]["get"]["responses"] |= {
        "206": {"description": "The range asked for.", "content": {get_blob.content_type: {}}},
        "304": {"description": "`If-None-Match` names it."},
    }
    for methods in paths.values():
        for described in methods.values():
            described["responses"]["default"] = failure
    return {
        "openapi": "3.1.0",
        "info": {"title": "ebt-node", "version": version("ebt-node")},
        "security": [{"token": [_ROLE_NAMES[Role.READ_ONLY]]}],
        "paths": dict(sorted(paths.items())),
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": named,
        },
    }


def _describe(operation: AnyOperation, named: Json) -> Json:
    summary, _, more = (inspect.getdoc(operation.function) or operation.name).partition("\n\n")
    described: Json = {
        "operationId": operation.name,
        "summary": summary,
        "tags": [operation.function.__module__.rpartition(".")[2]],
        "security": [{"token": [_ROLE_NAMES[operation.role]]}],
        "responses": _responses(operation, named),
    } | ({"description": more} if more else {})
    body, plain = operation.body, [p for p in operation.parameters.values() if not p.is_body]
    if operation.method == "GET" or body is not None:
        described["parameters"] = [_in_query(parameter, named) for parameter in plain]
    elif plain:
        fields = {
            "type": "object",
            "properties": {parameter.name: _schema(parameter, named) for parameter in plain},
            "required": [parameter.name for parameter in plain if parameter.required],
            "additionalProperties": False,
        }
        described["requestBody"] = {"required": bool(fields["required"]), "content": _json(fields)}
    if body is not None:
        raw = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        content = raw if body.is_upload else _json(_schema(body, named))
        described["requestBody"] = {"required": True, "content": content}
    return described


def _responses(operation: AnyOperation, named: Json) -> Json:
    if operation.streams:
        return {"200": {"description": "A stream.", "content": {operation.content_type: {}}}}
    if operation.result is type(None):
        return {"204": {"description": "Done."}}
    done: Json = {
        "description": "Done.",
        "content": _json(schema.describe(operation.result, named)),
    }
    if get_origin(operation.result) is Page:
        done["headers"] = {
            name: {"description": text, "schema": {"type": "string"}}
            for name, text in _PAGE_HEADERS.items()
        }
    return {"200": done}


def _events(named: Json) -> Json:
    described = _describe(events.events, named)
    described["responses"] = {"101": {"description": "The WebSocket is open."}}
    for name, offered in events.live_streams().items():
        parameter = Parameter(name, name, list[str], None)
        about = {"description": inspect.getdoc(offered.function) or name}
        described["parameters"].append(_in_query(parameter, named) | about)
    return described


def _plain(name: str, summary: str, media_type: str) -> Json:
    done = {"description": "Done.", "content": {media_type: {}}}
    return {"operationId": name, "summary": summary, "tags": ["server"], "responses": {"200": done}}


def _in_query(parameter: Parameter, named: Json) -> Json:
    found = _schema(parameter, named)
    choices = [choice for choice in found.get("anyOf", ()) if choice != {"type": "null"}]
    if len(choices) == 1:  # A query has no null.
        del found["anyOf"]
        found |= choices[0]
    return {"name": parameter.name, "in": "query", "required": parameter.required, "schema": found}


def _schema(parameter: Parameter, named: Json) -> Json:
    has_default = not parameter.required and parameter.default is not None
    return schema.describe(parameter.kind, named) | (
        {"default": parameter.default} if has_default else {}
    )


def _json(described: Json) -> Json:
    return {"application/json": {"schema": described}}
