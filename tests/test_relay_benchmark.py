"""The benchmarks of a relay run, and their lean devices are understood by real nodes."""

import pytest

from benchmarks import relay, relay_syncs


@pytest.mark.slow
def test_every_entry_is_read_and_every_receipt_comes_back(capsys, monkeypatch):
    monkeypatch.setenv(relay.ON_UVLOOP, "1")  # Or `main` would leave it set for later tests.
    relay.main(["--devices", "3", "--seconds", "1", "--rest", "0"])
    printed = capsys.readouterr().out
    assert "| keeps up | yes |" in printed
    assert "| entries that never got a receipt | 0 |" in printed


@pytest.mark.slow
def test_the_cost_of_a_sync_is_measured(capsys, monkeypatch):
    monkeypatch.setenv(relay.ON_UVLOOP, "1")
    relay_syncs.main(["30", "--real", "1", "--rounds", "1"])
    rows = dict(line.strip("| ").split(" | ") for line in capsys.readouterr().out.split("\n")[4:-1])
    assert 100 < float(rows["relay: bytes on disk for each entry"].replace(",", "")) < 2000
