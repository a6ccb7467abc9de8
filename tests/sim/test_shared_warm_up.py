"""The episub benchmark forks its runs from one warm-up, and must print what the command would."""

import pytest

from benchmarks.episub import ONE_SENDER, WarmUp
from ebt_node.sim.scenarios import run


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"fail": 0.5}, {"churn": 0.3}], ids=str)
def test_a_run_cast_after_its_warm_up_equals_one_cast_before(fault):
    whole = run("broadcast", nodes=20, **ONE_SENDER, **fault)
    assert WarmUp(20).finish(**fault).items() <= whole.items()
