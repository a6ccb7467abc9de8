"""The systemd unit."""

import shutil
import subprocess

import pytest

from tests.support.commands import COMMAND
from tests.support.public_data import ROOT


@pytest.mark.slow
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed, so the unit is not checked")
    text = (ROOT / "deploy" / "ebt-node.service").read_text()
    unit = tmp_path / "ebt-node.service"
    unit.write_text(text.replace("/opt/ebt-node/bin/ebt-node", COMMAND))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    faults = [line for line in done.stderr.splitlines() if unit.name in line]
    assert (done.returncode, faults) == (0, [])
