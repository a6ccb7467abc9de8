"""A mistyped word gets a suggestion, which is never run."""

import sys

import pytest

from ebt_node.cli import main


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("pubish hi", "publish"),
        ("PUBLISH hi", "publish"),
        ("expl me", "explain"),
        ("help", "--help"),
        ("invite creat", "create"),
        ("sim brodcast", "broadcast"),
        ("--jsno whoami", "--json"),
        ("read me --limt 3", "--limit"),
        ("serve --nolan", "--no-lan"),
        ("append a --file - --arrays item", "items"),
        ("sim broadcast --router episbu", "episub"),
        ("xyzzy", None),
        ("read me --tail", None),
    ],
)
def test_the_nearest_word_is_suggested_if_any_is_near(words, meant, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ebt-node", "--home", str(tmp_path / "new"), *words.split()])
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)  # `serve` would ignore SIGHUP.
    with pytest.raises(SystemExit, match="2"):
        main.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Did you mean {meant!r}?" in line if meant else "Did you mean" not in line
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_setting_that_is_a_choice_gets_one_too(homes):
    ann = homes("ann")
    assert ann.fails("serve", "--router", "episbu").endswith("did you mean episub?")
    assert ann.fails("serve", "--log-level", "warn").endswith("did you mean warning?")
    assert ann.fails("serve", "--log-format", "xml").endswith("choose one of text, json")
