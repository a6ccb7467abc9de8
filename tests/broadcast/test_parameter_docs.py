import re
from dataclasses import fields
from fractions import Fraction
from pathlib import Path

from ebt_node.broadcast.gossipsub.settings import GossipSettings, Scoring, TopicScoring

PAGE = Path(__file__).parents[2] / "docs/internals/gossipsub.md"


def test_the_manual_gives_every_parameter_with_its_default():
    section = PAGE.read_text(encoding="utf-8").split("## Parameters")[1]
    documented = dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", section, re.MULTILINE))
    defaults = {
        field.name: field.default
        for settings in (GossipSettings, Scoring, TopicScoring)
        for field in fields(settings)
    }
    assert {*documented, "scoring"} == set(defaults)
    for name, default in defaults.items():
        if isinstance(default, bool | str):
            assert documented[name] == str(default).lower(), name
        elif isinstance(default, int | float):
            assert float(Fraction(documented[name].replace(",", ""))) == default, name
