"""Seeded mutations through the fuzzer's own targets. The real fuzzing is tests/fuzz/run.py."""

import random

import pytest

from ebt_node.errors import EbtError
from tests.fuzz.run import load_targets

TARGETS = load_targets()
MUTATIONS = 150
SPLINTERS = [b"", b"\0", b"\xff", b"\x80\x80", b"[", b"{", b'"', b"\\", b"\n", b"-1", b"9" * 30]


def mutated(dice, data):
    for _ in range(dice.randint(1, 3)):
        at = dice.randrange(len(data) + 1)
        other = dice.randrange(len(data) + 1)
        put = dice.choice([dice.choice(SPLINTERS), dice.randbytes(1), data[other : other + 12]])
        data = data[:at] + put + data[at + dice.choice((0, 1, 1, 4, 40)) :]
    return data


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_raises_only_our_own_errors_in_one_line(name):
    target, dice = TARGETS[name], random.Random(name)
    refusals = (target.run(mutated(dice, dice.choice(target.seeds))) for _ in range(MUTATIONS))
    causes = {str(refusal) for refusal in refusals if refusal is not None}
    assert [cause for cause in causes if len(cause.splitlines()) != 1] == []


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_has_a_seed_that_reaches_its_end(name):
    target, refusals = TARGETS[name], []
    for seed in target.seeds:
        try:
            target.parse(seed)
        except EbtError as error:
            refusals.append(error)
    assert len(refusals) < len(target.seeds), refusals
