"""One definition for each thing that a node can be asked to do.

A command, an HTTP route and its part of the OpenAPI document all come from a function like this,
in any module of `ebt_node.web.operations`:

    @operation("GET /api/message", Needs.READER)
    async def get(call: Call, id: Annotated[str, "The message's id."]) -> Message:
        '''One message, by its id.'''
        return await call.node.get(id)

A coroutine gives one result. An async generator gives a stream: of JSON values, or of `bytes`.
Over HTTP, a GET takes its parameters from the query and a POST from a JSON object. If one
parameter is marked `BODY`, or is an `Upload`, it is the whole body and the others are in the query.
An operation with no route is for commands alone, as any that takes a local path must be.

A stream with the route "EVENTS" is offered on the WebSocket `/api/events`: it runs once for each
value that the query gives for its first parameter, and each item is sent with that name as `type`.
"""

import enum
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import IO, TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_type_hints

from ebt_node.errors import InvalidInputError
from ebt_node.storage.keys import ids
from ebt_node.web import schema

if TYPE_CHECKING:
    from ebt_node.node.api import Node
    from ebt_node.node.parts import Parts
    from ebt_node.web.access import Access

Item = TypeVar("Item")

BODY = object()
Upload = Annotated[IO[bytes], BODY]
Feed = Annotated[str, "A feed id, its `ssb:feed/classic/` form, or `me`."]
Force = Annotated[bool, "Sign even though the own feed may be longer elsewhere."]


class Needs(enum.Enum):
    """What a command opens when no `serve` is running."""

    READER = enum.auto()  # A read-only node, which takes no lock.
    WRITER = enum.auto()  # A node of its own, when its turn comes.
    SERVER = enum.auto()  # Nothing: it fails, and says to run `serve`.


@dataclass(frozen=True, slots=True)
class Call:
    """The node, and the ways to tell a waiting person how it goes. Call them on the event loop."""

    node: "Node"
    progress: Callable[[int, int], object] = lambda done, total: None
    notice: Callable[[str], object] = lambda text: None
    # Who may use the HTTP API. None unless the node is being served.
    access: "Access | None" = None

    @property
    def parts(self) -> "Parts":
        from ebt_node.node.api.base import parts_of

        return parts_of(self.node)

    def feed_id(self, text: str) -> str:
        return self.node.id if text == "me" else ids.parse_feed_id(text)


class Page(list[Item]):
    """Part of a long list. `next` holds the parameters to change for the rest, if there is any."""

    def __init__(self, items: Iterable[Item], next: Mapping[str, str | int] | None) -> None:
        super().__init__(items)
        self.next = next


@dataclass(frozen=True, slots=True)
class Parameter:
    # As callers spell it: the argument `from_` is called "from".
    name: str
    argument: str
    kind: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def is_body(self) -> bool:
        return BODY in getattr(self.kind, "__metadata__", ())

    @property
    def is_upload(self) -> bool:
        return bool(schema.bare(self.kind) == IO[bytes])


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]
    # Such as "GET /api/clock".
    route: str | None
    needs: Needs
    # What a stream of bytes holds.
    media_type: str
    # How many bytes of its upload it reads, if not all. No more is taken in.
    reads_at_most: Callable[["Parts"], int] | None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def streams(self) -> bool:
        return inspect.isasyncgenfunction(self.function)

    @property
    def content_type(self) -> str:
        """Of a stream."""
        return self.media_type if self.result is bytes else "application/x-ndjson"

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        kinds = get_type_hints(self.function, include_extras=True)
        found = (
            Parameter(name.removesuffix("_"), name, kinds[name], declared.default)
            for name, declared in list(inspect.signature(self.function).parameters.items())[1:]
        )
        return {parameter.name: parameter for parameter in found}

    @property
    def body(self) -> Parameter | None:
        return next((found for found in self.parameters.values() if found.is_body), None)

    @cached_property
    def result(self) -> Any:
        """The type of the result, or of each item of a stream."""
        kind = get_type_hints(self.function, include_extras=True)["return"]
        return get_args(kind)[0] if self.streams else kind

    async def run(self, call: Call, given: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """Check the arguments, then yield the one result or each item of the stream."""
        started = self.function(call, **self._checked(given))
        if self.streams:
            async with aclosing(started):
                async for item in started:
                    yield item
        else:
            yield await started

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given.keys() - self.parameters.keys():
            known = ", ".join(self.parameters) or "none"
            raise InvalidInputError(f"there is no parameter {name[:40]!r}; this takes {known}")
        arguments = {}
        for name, parameter in self.parameters.items():
            if name in given:
                if not parameter.is_upload:
                    schema.check(parameter.kind, given[name], name)
                arguments[parameter.argument] = given[name]
            elif parameter.required:
                raise InvalidInputError(f"the parameter {name} is missing; add it")
        return arguments


def operation(
    route: str | None,
    needs: Needs,
    *,
    media_type: str = "application/octet-stream",
    reads_at_most: Callable[["Parts"], int] | None = None,
) -> Callable[[Callable[..., Any]], Operation]:
    return lambda function: Operation(function, route, needs, media_type, reads_at_most)
