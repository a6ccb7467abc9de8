"""A released name, flag, route, column or setting is never removed or changed."""

import click
import pytest

from tests.compatibility import surface

pytestmark = pytest.mark.slow


def test_all_that_was_released_is_still_there():
    lost = sorted(surface.recorded() - surface.present())
    assert not lost, "users rely on these, so put them back:\n" + "\n".join(lost)


def test_every_addition_is_recorded():
    added = sorted(surface.present() - surface.recorded())
    cure = f"make these private, or promise them for good with `{surface.RECORD}`:\n"
    assert not added, cure + "\n".join(added)


def test_every_command_takes_the_common_flags_and_explains_its_own():
    for path, command in surface.every_command():
        options = [given for given in command.params if isinstance(given, click.Option)]
        assert {option.opts[0] for option in options} >= set(surface.COMMON_FLAGS), path
        assert command.help, path
        assert [option.name for option in options if not option.help] == [], path
