"""Tab in a real bash, and what zsh and fish are told."""

import os
import pty
import re
import subprocess
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from ebt_node.cli import offers, parameters
from ebt_node.cli.command import COMPLETION_VARIABLE
from ebt_node.cli.main import root
from ebt_node.storage.db import database
from tests.compatibility.surface import every_command
from tests.support.commands import COMMAND
from tests.support.named_feeds import fill
from tests.support.programs import need

HOSTILE = ["x$(touch y)", "x`id`", "x;y", "x'", 'x"', "x\\", "x*", "x,y", "x\ny", "x\x1b[2J", "-x"]
HOSTILE += ["x\u202e", "x\x9b", "x!y", "x{a}", "x>y", "x&", "x|y", "x#", "x%", "x~", "~x", "=x"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("EBT_NODE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def offered(*words):
    completer = ShellComplete(root, {}, "ebt-node", COMPLETION_VARIABLE)
    return {item.value: item.help for item in completer.get_completions([*words[:-1]], words[-1])}


@pytest.fixture
def tab(home, tmp_path):
    """Types a line and a Tab into bash, and gives the arguments that the line then has."""
    ours, theirs = pty.openpty()
    path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "TERM": "dumb", "INPUTRC": os.devnull, "HISTFILE": ""}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [need("bash", package="bash"), "--norc", "-i"]
    bash = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True, **streams)
    os.close(theirs)

    def run(keys):
        # Ctrl-A goes back to the start, to print the words in place of running them.
        os.write(ours, f"{keys}\x01printf '\\36%s' \x05 $'\\37'\n".encode())
        shown = b""
        while b"\x1f" not in shown:
            shown += os.read(ours, 4096)
        return shown.decode().split("\x1e")[2:-1]

    os.write(ours, b'eval "$(ebt-node completion bash)"\n')
    yield lambda line: run(f"ebt-node {line}\t")
    bash.kill()
    bash.wait()
    os.close(ours)


@pytest.mark.slow
def test_bash_completes_each_kind_of_word(tab, home, tmp_path):
    (ann,) = fill(home, ["Ann Lee"], ["back door"])
    (tmp_path / "an archive").touch()
    for typed, words in {
        "publi": ["publish"],
        "invite cr": ["invite", "create"],
        "read --lim": ["read", "--limit"],
        "append a --arrays=w": ["append", "a", "--arrays=whole"],
        "serve --router e": ["serve", "--router", "episub"],
        "import an": ["import", "an archive"],
        "--home ho": ["--home", "home/"],
        f"follow {ann[:9]}": ["follow", ann],
        f"follow {ann[:46]}": ["follow", ann],
        "read An": ["read", "Ann Lee"],
        "read 'Ann L": ["read", "Ann Lee"],
        "read Ann\\ Lee/": ["read", "Ann Lee/back door"],
        f"--home={home} read {ann} --log ": [f"--home={home}", "read", ann, "--log", "back door"],
    }.items():
        assert tab(typed) == words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "word", "answer"),
    [("zsh", "3", "plain\n--to=me\n_\n"), ("fish", "--to=m", "plain,--to=me\n")],
)
def test_zsh_and_fish_keep_a_flag_that_is_joined_to_its_value(homes, shell, word, answer):
    ann = homes("ann")
    ann.run("init")
    assert f"{COMPLETION_VARIABLE}={shell}_complete" in ann.run("completion", shell).stdout
    asking = {COMPLETION_VARIABLE: f"{shell}_complete", "EBT_NODE_HOME": str(ann.path)}
    asking |= {"COMP_WORDS": "ebt-node private send --to=m", "COMP_CWORD": word}
    assert ann.run(env=os.environ | asking).stdout == answer


def test_text_that_a_shell_or_a_terminal_could_obey_is_never_offered(home):
    *hostile, zoe = fill(home, [*HOSTILE, "Zoë"])
    (logger,) = fill(home, ["Zoë"], ["fine", *filter(str.isprintable, HOSTILE)])
    assert offered("read", "").keys() == {"me", "Zoë"}
    assert offered("read", "--log", "").keys() == {"fine"}
    described = offered("read", "@")
    assert [described[feed] for feed in (zoe, logger, *hostile)] == ["Zoë"] * 2 + [None] * len(
        HOSTILE
    )


def test_a_command_that_signs_is_offered_no_name_and_only_own_logs(home):
    (ann,) = fill(home, ["Ann"], ["sensor"])
    assert offered("read", "A").keys() == {"Ann"} and not offered("follow", "A")
    assert not offered("forget", "Ann/") and offered("forget", f"{ann}/")
    assert ann in offered("follow", "") and not offered("append", "")
    assert offered("request", ann, "--log", "") and not offered("read", "me", "--log", "")


def test_a_list_that_is_cut_short_has_no_longer_common_start(home, monkeypatch):
    fill(home, ["Aa1", "Aa2", "Aa3", "Ab"])
    monkeypatch.setattr(offers, "MAX_OFFERS", 3)
    assert list(offered("read", "A")) == ["Aa1", "Aa2", "Ab"]


def test_no_home_is_made_mended_or_migrated(home):
    assert not offered("read", "@") and not home.exists()
    fill(home, ["Ann"])
    db = database.open_writer(home / "store.sqlite")
    db.execute("PRAGMA user_version = 2")
    db.close()
    for content in ((home / "store.sqlite").read_bytes(), b"no store" * 100):
        (home / "store.sqlite").write_bytes(content)
        files = set(home.iterdir())
        assert not offered("read", "A")
        assert (set(home.iterdir()), (home / "store.sqlite").read_bytes()) == (files, content)


def test_every_file_and_folder_is_completed_as_one():
    for path, command in every_command():
        for given in command.params:
            if re.fullmatch(r"F|FILE|DIR|FOLDER|HOME", given.metavar or given.name.upper()):
                is_path = isinstance(given.type, click.Path)
                assert is_path or given.type in (parameters.FILE, parameters.FOLDER), path
