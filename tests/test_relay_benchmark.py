"""`python -m benchmarks.relay` runs, and its lean devices are understood by real nodes."""

import pytest

from benchmarks import relay


@pytest.mark.slow
def test_every_entry_is_read_and_every_receipt_comes_back(capsys, monkeypatch):
    monkeypatch.setenv(relay.ON_UVLOOP, "1")  # Or `main` would leave it set for later tests.
    relay.main(["--devices", "3", "--seconds", "1", "--rest", "0"])
    printed = capsys.readouterr().out
    assert "| keeps up | yes |" in printed
    assert "| entries that never got a receipt | 0 |" in printed
