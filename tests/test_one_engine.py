"""A protocol that kept its own eager links would go on passing its tests with a broken engine."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# For each protocol, a test that watches a link turn eager and then carry messages.
WITNESSES = {
    "gossipsub": "tests/broadcast/test_gossipsub_mesh.py"
    "::test_messages_are_relayed_to_the_mesh_and_to_floodsub_peers[1.2]",
    "episub": "tests/episub/test_tree.py"
    "::test_a_graft_makes_the_link_eager_and_is_answered_a_few_times_only",
    "EBT": "tests/replication/test_transcripts.py"
    "::test_an_announcement_brings_a_request_and_the_link_stays_eager",
}


def outcomes(*options):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-rA", "--tb=line"]
    command += [*options, *WITNESSES.values()]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    lines = [line.split() for line in report.splitlines() if "::" in line]
    return {
        name: [words[0] for words in lines if test in words] for name, test in WITNESSES.items()
    }


@pytest.mark.slow
def test_breaking_the_engines_graft_fails_tests_of_all_three_protocols():
    assert outcomes() == {name: ["PASSED"] for name in WITNESSES}
    assert outcomes("-p", "tests.support.broken_graft") == {name: ["FAILED"] for name in WITNESSES}
