"""The fleet guide, from its devices to a query on S3, with the stream killed as it goes."""

import json
import os
import random
import shlex
import signal
import subprocess
import time
from collections import defaultdict
from statistics import mean

import pytest

from ebt_node import BlockingNode
from ebt_node.pipeline.places import Place
from tests.pipeline.corpus import table, tuples
from tests.support.commands import eventually
from tests.support.manual import WITH_THE_COMMAND, blocks_of, run_in
from tests.support.spark import own_jvm

pytestmark = pytest.mark.spark
KILLS = 40 if os.environ.get("EBT_NODE_LONG") else 3
HOUR_MS = 3_600_000


@pytest.mark.timeout(120 + 60 * KILLS)
def test_killing_the_stream_changes_no_hourly_mean(master, on_s3, homes, tmp_path, monkeypatch):
    rng, hq, readings = random.Random(1), homes("hq"), defaultdict(list)
    relay = homes("relay").serve("--members-of", hq.id, "--logs", "*")
    hq.run("follow", relay.id)
    devices = [BlockingNode(tmp_path / name) for name in ("one", "two")]
    for device in map(homes.enter_context, devices):
        device.share("sensor", hq.id)
        hq.run("follow", device.id)
    hq.run("sync", relay.address)
    served = hq.serve("--members-of", "me", "--logs", "*", "--connect", relay.address)
    clock = [1_767_225_600_000]
    monkeypatch.setattr("ebt_node.node.logs.own_logs.now_ms", lambda: clock[0])

    def take_readings():
        for device in devices:
            for _ in range(3):
                clock[0] += rng.randrange(HOUR_MS // 4)
                entry = device.append("sensor", {"celsius": (celsius := rng.randrange(100) / 4)})
                readings[device.id, clock[0] // HOUR_MS].append(celsius)
            device.connect(relay.address)
            device.held_by(entry, by=hq.id)

    token, stream, query = (code for code in blocks_of("fleet.md") if "LAKE" in code)
    variables = {"LAKE": on_s3, "HQ_URL": served.http}
    run_in(tmp_path, [token])
    stream = stream.replace(" --once", "")
    flags = shlex.join([*master, "--json"])

    def start_stream():
        environment = own_jvm() | variables | WITH_THE_COMMAND
        command = ["bash", "-c", f"exec {stream.strip()} {flags}"]
        options = {"cwd": tmp_path, "env": environment, "start_new_session": True}
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
        )
        homes.enter_context(process)
        homes.callback(process.kill)
        return process

    def commits():
        return {
            one.place
            for one in Place.at(on_s3).listing(recursive=True)
            if ".json" in one.place.name
        }

    for _ in range(KILLS):
        take_readings()
        before, process = commits(), start_stream()
        # A batch makes eight commits, and then saves its cursor. The first also makes the tables.
        goal = rng.randint(1, 7) + 9 * (not before)
        eventually(lambda: len(commits() - before) >= goal or process.poll())  # noqa: B023
        os.killpg(process.pid, signal.SIGKILL)
        assert process.stderr.read() == b""

    take_readings()
    process = start_stream()
    assert json.loads(process.stdout.readline())["closed"] == 0
    process.terminate()
    assert (process.communicate()[1], process.returncode) == (b"", 0)

    printed = run_in(tmp_path, [f"unset ${{!SPARK_CONN*}}; {query.strip()} {flags}"], **variables)
    assert [tuple(json.loads(line).values()) for line in printed.splitlines()] == [
        (device, time.strftime("%FT%T.000Z", time.gmtime(hour * 3600)), mean(values))
        for (device, hour), values in sorted(readings.items())
    ]
    for name, key in {"messages": ["hash"], "sightings": ["hash"], "entries": ["id"]}.items():
        assert len(set(rows := tuples(table(on_s3, name), *key))) == len(rows)
    assert len(table(on_s3, "sightings")) == len(table(on_s3))
    assert table(on_s3, "gaps") == table(on_s3, "forks") == []
