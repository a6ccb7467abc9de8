from dataclasses import dataclass

import pytest

from ebt_node.node.events import Event, EventBus


@dataclass(frozen=True)
class Rang(Event):
    pass


@dataclass(frozen=True)
class Opened(Event):
    pass


def test_an_event_reaches_all_its_handlers_before_one_that_it_caused():
    events, seen = EventBus(), []
    events.on(Rang, lambda _: events.emit(Opened()), seen.append)
    events.on(Opened, seen.append)
    events.emit(Rang())
    assert seen == [Rang(), Opened()]


def test_a_handler_that_fails_keeps_the_event_from_no_other():
    events, seen = EventBus(), []
    events.on(Rang, lambda _: 1 / 0, seen.append)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            events.emit(Rang())
    assert seen == [Rang(), Rang()]
