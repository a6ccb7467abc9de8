"""Signatures verified in bulk give the same verdicts, whichever process verifies them."""

import subprocess
import sys

import psutil
import pytest

from ebt_node.storage.formats.registry import check_runs
from ebt_node.storage.keys import signatures, verifiers
from ebt_node.storage.keys.verifiers import Verifiers, verify_all
from tests.support.signed import ANN, BOB, SENSOR, blocks, posts

EXPECTED = bytes(number % 3 != 0 for number in range(20))
CLAIMS = [
    (ANN.public_key, (ANN if good else BOB).sign(bytes(number)), bytes(number))
    for number, good in enumerate(EXPECTED)
]


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(verifiers, "SIGNATURES_BEFORE_A_PROCESS", 0)
    monkeypatch.setattr(verifiers.os, "cpu_count", lambda: 2)
    with Verifiers() as threads:
        yield threads
    assert not helpers()


def helpers():
    return [child for child in psutil.Process().children() if "signatures" in str(child.cmdline())]


def test_a_process_gives_the_verdicts_that_this_one_does(pool, monkeypatch):
    assert verify_all(CLAIMS) == EXPECTED
    monkeypatch.setattr(signatures, "verifies", lambda *_: pytest.fail("verified here"))
    assert pool.submit(verify_all, CLAIMS).result() == EXPECTED


def test_a_process_that_dies_costs_no_verdict(pool):
    def before_and_after():
        before = verify_all(CLAIMS)
        (helper,) = helpers()
        helper.kill()
        return before, verify_all(CLAIMS), verify_all(CLAIMS)

    assert pool.submit(before_and_after).result() == (EXPECTED,) * 3


def test_a_process_that_cannot_start_costs_no_verdict(pool, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert pool.submit(verify_all, CLAIMS).result() == EXPECTED


def test_a_script_with_no_main_guard_runs_once(tmp_path):
    script = tmp_path / "app.py"
    script.write_text(
        "from ebt_node.storage.keys.verifiers import Verifiers, verify_all\n"
        f"print(sum(Verifiers().submit(verify_all, {CLAIMS!r} * 100).result()))\n"
    )
    assert subprocess.check_output([sys.executable, script]) == b"%d\n" % (100 * sum(EXPECTED))


def test_a_forgery_cuts_only_its_own_run():
    ann, bob = ([record.body for record in posts(4, author)] for author in (ANN, BOB))
    forged = [*ann[:2], ann[2].replace(b"hello", b"jello"), ann[3]]
    runs = [(BOB.id, bob), (SENSOR, blocks([1, 2])), (ANN.id, forged), (ANN.id, []), (ANN.id, ann)]
    checked = check_runs(runs)
    assert [len(run.records) for run in checked] == [4, 2, 2, 0, 4]
    assert [str(run.error) for run in checked if run.error] == [
        "the signature of message 3 does not verify"
    ]


def test_stray_output_of_a_process_is_never_taken_for_verdicts(pool, monkeypatch, tmp_path):
    chatter, ran = tmp_path / "python", tmp_path / "ran"
    chatter.write_text(f"#!/bin/sh\ntouch '{ran}'\nprintf '%099d\\n' 0\nexec cat >/dev/null\n")
    chatter.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(chatter))
    assert pool.submit(verify_all, CLAIMS).result() == EXPECTED
    assert ran.exists()
