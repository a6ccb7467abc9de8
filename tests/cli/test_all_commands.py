"""What holds for every command: with and without a running node, and however it ends."""

import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import closing

import click
import pytest

from ebt_node import HomeBusyError, NotServingError
from ebt_node.cli import app as app_module
from ebt_node.cli import main
from ebt_node.cli.output import Output, safe, safe_json
from ebt_node.client import connection
from ebt_node.storage.files.home import Home, HomeLock
from ebt_node.web.operations import every_operation, publishing, reading
from tests.support.commands import PATIENCE_SECONDS
from tests.support.nodes import post

slow = pytest.mark.slow


@pytest.fixture
def app(tmp_path):
    with closing(app_module.App(Home.at(tmp_path / "ann"), Output(as_json=True), {})) as opened:
        yield opened


@slow
def test_a_running_node_is_reached_through_a_private_socket_however_long_its_path(homes):
    ann = homes("deep/" * 30 + "ann")
    served = ann.serve()
    assert stat.S_IMODE((ann.path / "socket").stat().st_mode) == 0o600
    assert ann.one("init") == {"id": served.id}
    assert "neither connected" in ann.fails("disconnect", "me")
    assert "another network" in ann.fails("whoami", "--caps", "A" * 43 + "=")
    served.stop()
    assert not (ann.path / "socket").exists()
    assert "needs a running node" in ann.fails("disconnect", "me")


@slow
def test_the_socket_of_a_killed_node_is_in_nobodys_way(homes):
    ann = homes("ann")
    killed = ann.serve().process
    killed.kill()
    killed.wait()
    assert ann.one("publish", "hi")["value"]["sequence"] == 1
    ann.serve()
    assert ann.one("publish", "hi")["value"]["sequence"] == 2


def test_a_writer_names_who_holds_the_home_and_a_reader_needs_no_turn(app, monkeypatch):
    monkeypatch.setattr(app_module, "TURN_SECONDS", 0)
    message = app.call(publishing.publish, content=post())
    app.release()
    lock = HomeLock(app.home)
    lock.acquire()
    assert app.call(reading.get, message.id) == message
    with pytest.raises(HomeBusyError, match=r"held by process \d+"):
        app.call(publishing.publish, content=post())
    lock.release()


@slow
def test_a_waiting_writer_turns_to_a_node_that_starts_meanwhile(app, homes, monkeypatch):
    open_socket, started = connection.open_socket, []

    def start_just_after_looking(home):
        try:
            return open_socket(home)
        except NotServingError:
            started.append(homes("ann").serve())
            raise

    monkeypatch.setattr(connection, "open_socket", start_just_after_looking)
    assert app.call(publishing.publish, content=post()).author == started[0].id


@slow
@pytest.mark.parametrize("arguments", [["--help"], ["publish", "hi"]])
def test_neither_aiohttp_nor_spark_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ebt_node.cli", *arguments]
    trace = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in trace.splitlines()}
    assert "click" in imported
    assert not imported & {"aiohttp", "pyspark", "matplotlib", "pandas"}


@slow
def test_a_command_that_talks_to_serve_does_not_load_a_node_of_its_own(homes):
    ann = homes("ann")
    ann.serve()
    trace = ann.run("publish", "hi", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "ebt_node.client.client" in trace
    assert "shell_completion" not in trace and "lookup" not in trace
    assert "ebt_node.node.wiring" not in trace and "aiohttp" not in trace


@slow
def test_failures_are_one_line_with_the_right_status(homes, tmp_path):
    ann = homes("ann")
    assert "Made a new identity" in ann.run("--json", "whoami").stderr
    assert "`ebt-node publish --help`" in ann.fails("publish", status=2)
    assert "'\\x1b[2J' is not a feed id" in ann.fails("follow", "\x1b[2J")
    assert "it is empty" in ann.fails("whoami", "--home", "", status=2)
    (tmp_path / "file").touch()
    assert "cannot write to the home" in homes("file").fails("whoami")


@slow
def test_a_closed_pipe_and_ctrl_c_end_a_command_quietly(homes):
    ann = homes("ann")
    ann.run("publish", "--file", "-", input=f"{json.dumps(post())}\n" * 1000)
    headed = ann.start("read", "me", "--json")
    headed.stdout.readline()
    headed.stdout.close()
    live = ann.start("read", "me", "--live", "--from", 1000)
    live.stdout.readline()
    live.send_signal(signal.SIGINT)
    for process, status in ((headed, 0), (live, -signal.SIGINT)):
        assert (process.wait(PATIENCE_SECONDS), process.stderr.read()) == (status, b"")


@slow
def test_the_simulator_takes_the_common_options_before_its_name(homes):
    printed = homes("ann").run("--json", "sim", "broadcast", "--nodes", 20, "--messages", 1).stdout
    assert json.loads(printed)["expected"] == 20


def test_even_a_bug_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ebt-node", "whoami"])
    monkeypatch.setattr(app_module.App, "call", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="1"):
        main.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert "ZeroDivisionError" in line


def test_every_command_loads_with_a_summary_and_every_route_is_described():
    context = click.Context(main.root)
    for name in main.root.list_commands(context):
        assert main.root.get_command(context, name).help, name
    for operation in every_operation().values():
        assert not operation.is_public or operation.function.__doc__, operation.name


def test_text_cannot_drive_the_terminal():
    text = "é\x1b[2J\r\n\x9b\u202e\x7f"
    assert safe(text + "\ud800") == r"é\x1b[2J\r\n\x9b\u202e\x7f\ud800"
    line = safe_json(json.dumps(text, ensure_ascii=False).encode()).decode()
    assert line.isprintable() and json.loads(line) == text
