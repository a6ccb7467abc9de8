"""What is printed short can be pasted back, and nothing is signed or deleted on a guess."""

import re
import shlex

import pytest

from ebt_node.cli.parameters import FeedType
from tests.compatibility.surface import every_command
from tests.support.commands import eventually
from tests.support.named_feeds import fill

slow = pytest.mark.slow


@slow
def test_what_a_command_prints_is_taken_by_those_that_read(ann):
    (bob,) = fill(ann.path, ["Bob \x1b[2J"], ["sensor"])
    printed = ann.run("changes", "--log", "sensor").stdout.split("  ")[0]
    assert printed == f"Bob \\x1b[2J ({bob[:9]})/sensor"
    done = ann.run("read", printed)
    assert done.stdout.endswith('"sensor"\n') and bob in done.stderr
    assert ann.one("changes", "--feed", printed)["message"]["author"] == bob
    assert ann.one("logs", f"{bob[:9]}…")["author"] == bob
    assert ann.one("explain", "bob…/sensor")["feed"] == f"{bob}/sensor"
    assert ann.run("export", bob[:9]).stdout == ann.run("export", bob).stdout != ""
    assert "one log's name" in ann.fails("read", printed, "--log", "other")
    assert "takes a feed" in ann.fails("export", printed)
    assert "nor the name or short id" in ann.fails("read", "Carol")


@slow
def test_a_name_that_several_claim_is_refused_with_their_ids_and_a_friend_first(ann):
    claimants = fill(ann.path, ["Bob"] * 7)
    ann.run("follow", friend := max(claimants))
    line = ann.fails("read", "Bob")
    listed = [word for word in line.split() if word in claimants]
    assert "fits 7 feeds" in line and "2 more" in line
    assert listed == [friend, *sorted(claimants)[:4]]


@slow
def test_nothing_is_signed_shared_or_deleted_for_a_name_or_a_short_id(ann):
    (bob,) = fill(ann.path, ["Bob"], ["sensor"])
    ann.run("append", "notes", "1")
    before = ann.one("clock"), ann.json("logs")
    for words in [
        *(f"{verb} Bob" for verb in ("follow", "unfollow", "block", "unblock", "forget")),
        f"follow {bob[:9]}",
        f"request 'Bob ({bob[:9]})'",
        f"share notes {bob} Bob",
        "unshare notes Bob",
        "private send hi --to Bob",
        "retain notes --until-held-by Bob",
        "serve --listen 127.0.0.1:0 --http 127.0.0.1:0 --members-of Bob",
        "serve --listen 127.0.0.1:0 --http 127.0.0.1:0 --allow Bob",
    ]:
        assert ann.fails(*shlex.split(words)).endswith(f"give {bob}"), words
    assert (ann.one("clock"), ann.json("logs")) == before


@slow
def test_the_id_that_is_offered_for_a_log_deletes_only_that_log(ann):
    (bob,) = fill(ann.path, ["Bob"], ["a b", "c"])
    offered = shlex.split(ann.fails("forget", "Bob/a b").partition("give ")[2])
    ann.run("forget", *offered)
    assert ann.one("clock").keys() == {bob, f"{bob}/c"}
    assert "takes a feed" in ann.fails("block", f"{bob}/c")
    assert "one log's name" in ann.fails("request", f"{bob}/c", "me")


@slow
def test_a_peer_is_disconnected_by_the_short_form_of_either_id(homes):
    ann, there = homes("ann"), homes("bob").serve("--libp2p", "127.0.0.1:0")
    ann.serve()
    libp2p = there.ready["libp2p"]
    for address, short in [(there.address, f"{there.id[:9]}…"), (libp2p, f"…{libp2p[-8:]}")]:
        ann.run("connect", address)
        ann.run("disconnect", short)
        eventually(lambda: not ann.json("peers"))
        assert "short id of a peer" in ann.fails("disconnect", short)


def test_only_these_commands_take_a_guess():
    guessing = set()
    for path, command in every_command():
        for given in command.params:
            if re.search(r"\bFEED\b", given.metavar or given.name.upper()):
                assert isinstance(given.type, FeedType), (path, given.name)
                guessing |= set() if given.type.whole else {path.removeprefix("ebt-node ")}
    assert guessing == {
        "read",
        "changes",
        "logs",
        "explain",
        "export",
        "disconnect",
        "pipeline sql",
    }
