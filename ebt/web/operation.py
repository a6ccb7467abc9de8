"""One definition for each thing that a node can be asked to do.

An HTTP route, its checks, its part of the OpenAPI document and the typed call of `Client` all come
from a function like this, in any module of `ebt_node.web.operations`:

    @operation("GET /api/message", Needs.READER)
    async def get(call: Call, id: Annotated[str, "The message's id."]) -> Message:
        '''One message, by its id.'''
        return await call.node.get(id)

A coroutine gives one result. An async generator gives a stream: of JSON values, or of `bytes`.
Over HTTP, a GET takes its parameters from the query and a POST from a JSON object. If one
parameter is marked `BODY`, or is an `Upload`, it is the whole body and the others are in the query.

A route needs a token that may write, unless it names another `role`. Give a lower one only to a GET
that changes no data, sets off no traffic with peers, and gives out no key, setting or invite.

One that uses the store and the own feeds, and never asks which other feeds are held or fetched, is
`only_own`. With no `serve` running, its command then loads nothing of those.

One that takes a local path must be `SOCKET_ONLY`, so that only the home's owner can call it.
A parameter named `on_…` is a callback. Callers on the home's socket may give it, and HTTP has none.

A stream with the route `EVENTS` is offered on the WebSocket `/api/events`: it runs once for each
value that the query gives for its first parameter, and each item is sent with that name as `type`.
"""

import enum
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property
from typing import (
    IO,
    TYPE_CHECKING,
    Annotated,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    TypeVar,
    get_args,
    get_type_hints,
)

from ebt_node.errors import InvalidInputError
from ebt_node.spelling import closest
from ebt_node.storage.keys import ids
from ebt_node.web import schema
from ebt_node.web.long_polls import LongPolls
from ebt_node.web.roles import Role

if TYPE_CHECKING:
    from ebt_node.node.node import Node
    from ebt_node.node.wiring import Services
    from ebt_node.web.access import Access

Item = TypeVar("Item")
Params = ParamSpec("Params")
Result = TypeVar("Result", covariant=True)

SOCKET_ONLY, EVENTS = "SOCKET_ONLY", "EVENTS"
# They carry the `cursor` and the `warning` of a `Page`.
CURSOR_HEADER, WARNING_HEADER = "Ebt-Cursor", "Ebt-Warning"

BODY = object()
Upload = Annotated[IO[bytes], BODY]
Feed = Annotated[str, "A feed id, its `ssb:feed/classic/` form, or `me`."]
Force = Annotated[bool, "Sign even though the own feed may be longer elsewhere."]
Log = Annotated[str | None, "The name of one of the feed's logs."]
OwnLog = Annotated[str, "The name of one of this identity's logs."]
# Gets how much is done, and the total.
OnProgress = Callable[[int, int], object] | None
# It may depend on the arguments.
OnlyOwn = bool | Callable[[Mapping[str, Any]], bool]


class Needs(enum.Enum):
    """What a command opens when no `serve` is running."""

    READER = enum.auto()  # A read-only node, which takes no lock.
    WRITER = enum.auto()  # A node of its own, when its turn comes.
    SERVER = enum.auto()  # Nothing: it fails, and says to run `serve`.


@dataclass(frozen=True, slots=True)
class Call:
    """What an operation works on."""

    node: "Node"
    # A remark for the person who waits for a command.
    notice: Callable[[str], object] = lambda text: None
    # Who may use the HTTP API. None unless the node is being served.
    access: "Access | None" = None
    role: Role = Role.OWNER
    polls: LongPolls = field(default_factory=LongPolls)

    @property
    def services(self) -> "Services":
        from ebt_node.node.node import services_of

        return services_of(self.node)

    def feed_id(self, text: str) -> str:
        return self.node.id if text == "me" else ids.parse_feed_id(text)


class Page(list[Item]):
    """Part of a long list. `next` holds the parameters to change for the rest, if there is any."""

    def __init__(self, items: Iterable[Item], next: Mapping[str, str | int] | None) -> None:
        super().__init__(items)
        self.next = next
        # Where to go on from. It is past whatever a filter left out.
        self.cursor: str | None = None
        # Why the page lacks something that was asked for.
        self.warning: str | None = None


@dataclass(frozen=True)
class Parameter:
    """One argument that an operation takes from its caller."""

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

    @cached_property
    def is_upload(self) -> bool:
        return bool(schema.bare(self.kind) == IO[bytes])

    @cached_property
    def fits(self) -> schema.Test:
        return (lambda file: True) if self.is_upload else schema.test_of(self.kind)


@dataclass(frozen=True)
class Operation(Generic[Params, Result]):
    """A function on a node, with what its signature says about how to call it from elsewhere."""

    function: Callable[Concatenate[Call, Params], Result]
    # Such as "GET /api/clock", or SOCKET_ONLY, or EVENTS.
    route: str
    needs: Needs
    # The least of those who may call it over HTTP.
    role: Role
    # What a stream of bytes holds.
    media_type: str
    # How many bytes of its upload it reads, if not all. No more is taken in.
    reads_at_most: Callable[["Services"], int] | None
    only_own: OnlyOwn

    def __post_init__(self) -> None:
        if self.role < Role.READ_WRITE and (self.needs is Needs.WRITER or self.method != "GET"):
            raise TypeError(f"{self.name} may change the node, so it needs a token that may write")

    @cached_property
    def name(self) -> str:
        return self.function.__name__

    @property
    def is_public(self) -> bool:
        """Whether it is a route of the HTTP API."""
        return self.route not in (SOCKET_ONLY, EVENTS)

    @cached_property
    def method(self) -> str:
        return self.route.split()[0] if self.is_public else "POST"

    @cached_property
    def path(self) -> str:
        return self.route.split()[1] if self.is_public else f"/socket/{self.name}"

    @cached_property
    def streams(self) -> bool:
        return inspect.isasyncgenfunction(self.function)

    @property
    def content_type(self) -> str:
        """Of a stream."""
        return self.media_type if self.result is bytes else "application/x-ndjson"

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """All but the callbacks."""
        declared = inspect.signature(self.function).parameters
        return {
            name: Parameter(name, argument, self._types[argument], declared[argument].default)
            for argument, name in self._names.items()
            if name not in self.callbacks
        }

    @cached_property
    def callbacks(self) -> dict[str, Sequence[Any]]:
        """The types of each one's arguments. It is declared as `Callable[...] | None`."""
        found = (name for name in self._names if name.startswith("on_"))
        return {name: get_args(get_args(self._types[name])[0])[0] for name in found}

    @cached_property
    def body(self) -> Parameter | None:
        return next((found for found in self.parameters.values() if found.is_body), None)

    @cached_property
    def result(self) -> Any:
        """The type of the result, or of each item of a stream."""
        kind = self._types["return"]
        return get_args(kind)[0] if self.streams else kind

    def needs_all_feeds(self, given: Mapping[str, Any]) -> bool:
        return not (self.only_own(given) if callable(self.only_own) else self.only_own)

    def bind(self, *arguments: Params.args, **keywords: Params.kwargs) -> dict[str, Any]:
        """The arguments of a call, by the names that a request gives them."""
        given = dict(zip(self._names.values(), arguments, strict=False))
        for argument, value in keywords.items():
            given[self._names[argument]] = value
        return given

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse what does not fit the signature. Returns the function's keywords."""
        keywords = {}
        for name, value in given.items():
            if (parameter := self.parameters.get(name)) is not None:
                if not parameter.fits(value):
                    raise schema.misfit(parameter.kind, value, name)
                keywords[parameter.argument] = value
            elif name in self.callbacks:
                if value is not None and not callable(value):
                    raise InvalidInputError(f"{name} must be a function; leave it out otherwise")
                keywords[name] = value
            else:
                meant = closest(name[:40], self.parameters)
                known = ", ".join(self.parameters) or "none"
                cure = f"did you mean {meant}?" if meant else f"this takes {known}"
                raise InvalidInputError(f"there is no parameter {name[:40]!r}; {cure}")
        for name in self._required:
            if name not in given:
                raise InvalidInputError(f"the parameter {name} is missing; add it")
        return keywords

    def start(self, call: Call, given: Mapping[str, Any]) -> Any:
        """Check the arguments, and give the function's coroutine or its stream."""
        function: Callable[..., Any] = self.function
        return function(call, **self.check(given))

    async def run(self, call: Call, given: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """As `start`, but it yields the one result or each item of the stream."""
        started = self.start(call, given)
        if self.streams:
            async with aclosing(started):
                async for item in started:
                    yield item
        else:
            yield await started

    @cached_property
    def _required(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.required]

    @cached_property
    def _types(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)

    @cached_property
    def _names(self) -> dict[str, str]:
        arguments = list(inspect.signature(self.function).parameters)[1:]
        return {argument: argument.removesuffix("_") for argument in arguments}


AnyOperation = Operation[..., Any]


def operation(
    route: str,
    needs: Needs,
    *,
    role: Role = Role.READ_WRITE,
    media_type: str = "application/octet-stream",
    reads_at_most: Callable[["Services"], int] | None = None,
    only_own: OnlyOwn = False,
) -> Callable[[Callable[Concatenate[Call, Params], Item]], Operation[Params, Item]]:
    return lambda function: Operation(
        function, route, needs, role, media_type, reads_at_most, only_own
    )
