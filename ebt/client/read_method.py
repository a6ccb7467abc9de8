"""The type of `read`, since a type checker cannot carry overloads through a wrapper."""

from typing import Protocol, TypeVar, overload

from ebt_node.node.feeds.notices import OnClosed, OnGap

Messages = TypeVar("Messages", covariant=True)
Entries = TypeVar("Entries", covariant=True)


class ReadMethod(Protocol[Messages, Entries]):
    """`Node.read`: an iterator of messages, or of entries if a log is named."""

    @overload
    def __call__(
        self,
        feed: str,
        *,
        log: None = None,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
        on_closed: OnClosed | None = None,
    ) -> Messages: ...

    @overload
    def __call__(
        self,
        feed: str,
        *,
        log: str,
        start: int | None = None,
        end: int | None = None,
        limit: int | None = None,
        reverse: bool = False,
        live: bool = False,
        on_gap: OnGap | None = None,
        on_closed: OnClosed | None = None,
    ) -> Entries: ...
