"""How one service tells others what has happened, without knowing who they are.

A service is given `emit`, and nothing else of the bus. Every subscription is in `wiring.py`.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar


class Event:
    """Something that has happened. Each kind is a frozen dataclass, named in the past tense."""

    __slots__ = ()


Emit = Callable[[Event], None]
Kind = TypeVar("Kind", bound=Event)


class EventBus:
    """Calls the handlers of each event in the order that they subscribed, before `emit` returns.

    An event that a handler emits waits until the present one has reached all of its handlers. So
    no handler sees the effect of an event before it has seen that event.
    """

    def __init__(self) -> None:
        self._handlers: dict[type[Event], list[Callable[[Any], object]]] = {}
        self._queue: deque[Event] = deque()

    def on(self, kind: type[Kind], *handlers: Callable[[Kind], object]) -> None:
        self._handlers.setdefault(kind, []).extend(handlers)

    def emit(self, event: Event) -> None:
        queue = self._queue
        queue.append(event)
        if len(queue) > 1:
            return
        failures = []
        while queue:
            event = queue[0]
            # One handler's fault must not keep the others from learning of a commit.
            for handler in self._handlers.get(type(event), ()):
                try:
                    handler(event)
                except Exception as error:
                    failures.append(error)
            queue.popleft()
        if failures:
            raise failures[0]
