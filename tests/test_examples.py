"""The programs in examples/, run as a user would run them."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"

pytestmark = pytest.mark.slow


@contextmanager
def chat(*arguments):
    command = [sys.executable, EXAMPLES / "chat.py", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, **pipes) as process:
        yield process, process.stdout.readline().strip()
    assert process.returncode == 0


def next_line(process):
    return process.stdout.readline().rstrip("\n").partition(": ")[2]


def test_the_chat_delivers_history_and_live_lines_as_text(tmp_path):
    with chat(tmp_path / "ann") as (ann, address):
        print("before you came", file=ann.stdin)
        assert next_line(ann) == "before you came"
        with chat(tmp_path / "bob", address) as (bob, _):
            assert next_line(bob) == "before you came"
            print("hello \x1b[2J", file=bob.stdin)
            assert next_line(ann) == next_line(bob) == r"hello \x1b[2J"


def test_the_sensor_index_counts_each_reading_once_across_runs(tmp_path):
    for _ in range(2):
        output = subprocess.check_output([sys.executable, EXAMPLES / "sensor.py", tmp_path])
    assert output.decode().splitlines() == [
        "day 1: 24 readings, warmest 21.0 C",
        "day 2: 24 readings, warmest 22.0 C",
    ]


def test_the_writers_of_a_document_agree_through_a_relay_that_cannot_read(tmp_path):
    for runs in (1, 2):
        command = [sys.executable, EXAMPLES / "shared_document.py", tmp_path]
        *writers, relay = subprocess.check_output(command, text=True).splitlines()
        (text,) = {line.partition(" reads ")[2] for line in writers}
        assert len(writers) == 3
        assert [text.count(thing) for thing in ("tent", "stove", "map")] == [runs] * 3
        assert relay == "the relay holds 3 logs, and can read 0"
    stored = [path for path in (tmp_path / "relay").rglob("*") if path.is_file()]
    assert not any(b"Bring a" in path.read_bytes() for path in stored)


def test_the_fleet_delivers_each_day_once_and_its_devices_keep_nothing(tmp_path):
    for day in (1, 2):
        command = [sys.executable, EXAMPLES / "fleet.py", tmp_path]
        assert subprocess.check_output(command, text=True).splitlines() == [
            "headquarters got 72 new readings",
            *(
                f"{name} has a receipt for {24 * day}, still holds 0, and was told to carry on"
                for name in ("pump", "mill", "silo")
            ),
            "the relay holds 4 logs, and can read 0",
        ]
