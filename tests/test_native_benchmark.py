"""`python -m benchmarks.native` runs, and says which peers it left out."""

import pytest

from benchmarks import brokers, native

pytestmark = pytest.mark.slow

LEAST = ["--runs", "1", "--scale", "0.0001"]


def names_in(printed):
    """The first cell of each row of the tables."""
    return [line.split(" | ")[0][2:] for line in printed.splitlines() if line.startswith("| ")]


def test_peers_without_a_program_are_left_out_with_a_notice(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    native.main(["live", "--plot", str(tmp_path / "plot.png"), *LEAST])
    printed = capsys.readouterr().out
    assert "Left out: NATS, defaults, since the program nats-server is not on PATH." in printed
    assert "Left out: Valkey, fsync always, since the program valkey-server is not" in printed
    assert names_in(printed) == ["append to replica", "ebt-node"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_without_its_client_is_left_out_with_a_notice(monkeypatch, capsys):
    monkeypatch.setattr(brokers.shutil, "which", lambda program: f"/bin/{program}")
    monkeypatch.setattr(brokers, "find_spec", lambda module: None)
    native.main(["appends", *LEAST])
    printed = capsys.readouterr().out
    assert "Left out: NATS, defaults, since the Python package nats-py is not installed." in printed
    ours = ["ebt-node", "ebt-node, attached", "ebt-node, by HTTP", "floor", "HTTP with no append"]
    assert names_in(printed) == ["single appends", *ours]


def test_a_ratio_is_our_figure_divided_by_that_of_the_peer_named(capsys):
    delays = {"ebt-node": (3, 4), "NATS, defaults": (1, 1), "NATS, sync always": (2, 5)}
    figures = {name: {"p50": p50, "p99": p99} for name, (p50, p99) in delays.items()}
    native.print_table(native.PARTS["live"], figures)
    assert "| ebt-node | 3 | 4 | **1.50 ×** | **0.80 ×** |" in capsys.readouterr().out
