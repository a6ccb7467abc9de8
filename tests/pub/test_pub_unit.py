"""The systemd unit, and the settings that docs/guides/pub.md lists."""

import re
import shutil
import subprocess
from dataclasses import asdict

import pytest

from ebt_node.config.settings import PubSettings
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


def test_the_page_gives_every_setting_with_its_default():
    section = (
        (ROOT / "docs/guides/pub.md").read_text().partition("## Settings")[2].partition("##")[0]
    )
    listed = dict(re.findall(r"^\| `(\w+)` \| ([\w,]+) \|", section, re.MULTILINE))
    assert listed == {
        name: str(value).lower() if isinstance(value, bool) else f"{value:,}"
        for name, value in asdict(PubSettings()).items()
    }
