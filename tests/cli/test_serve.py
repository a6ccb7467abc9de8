"""Running a node: its settings, its log, and its end."""

import json
import logging
import os
import signal
import socket
import sys

import ifaddr
import pytest

from ebt_node import InvalidInputError
from ebt_node.cli.log_output import Formatter, logging_to_stderr
from ebt_node.config.loading import load_config
from ebt_node.config.settings import Logging
from ebt_node.netproto.interfaces import dialable_hosts
from tests.support.commands import PATIENCE_SECONDS

KEY, SEED = "k" * 42 + "A=", "s" * 42 + "A="


def test_flags_are_above_the_environment_which_is_above_the_file(tmp_path, monkeypatch):
    file = tmp_path / "config.toml"
    text = 'hops = 1\nrouter = "episub"\ndisk_budget = "1.5 GB"\n[logging]\nformat = "json"\n'
    file.write_text(text, "utf-16", newline="\r\n")
    environment = {"HOPS": "3", "LOGS": "a, b", "LOGGING_LEVEL": "DEBUG", "LAN": "No"}
    for name, value in environment.items():
        monkeypatch.setenv(f"EBT_NODE_{name}", value)
    assert load_config(file, {}).hops == 3
    loaded = load_config(file, {"hops": 0, "router": None})
    assert (loaded.hops, loaded.router, loaded.logs, loaded.lan) == (0, "episub", ("a", "b"), False)
    assert (loaded.logging, loaded.disk_budget) == (
        Logging("debug", "json"),
        1_500_000_000,
    )
    monkeypatch.setenv("EBT_NODE_HOPS", "many")
    with pytest.raises(InvalidInputError, match="the environment: the setting hops must be"):
        load_config(file, {})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hopz = 1", "did you mean hops"),
        ("hops = -1", "whole number"),
        ("hops = 17", "limit of 16"),
        ("hops =", "not valid TOML"),
        ('[logging]\nlevel = "loud"', "one of debug"),
        ("[logging]\nhops = 1", "above the first"),
    ],
)
def test_a_bad_setting_is_named_with_its_file(tmp_path, text, cause):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(InvalidInputError, match=f"config.toml.*{cause}"):
        load_config(tmp_path / "config.toml", {})


@pytest.mark.parametrize("as_json", [False, True])
def test_a_log_line_keeps_text_as_text_and_holds_no_secret(as_json):
    secrets = (
        f"h:1:@{KEY}.ed25519~{SEED} net:h:1~shs:{KEY}:{SEED} Bearer {SEED} /signin?code={SEED}"
        f" {'s' * 86}==.ed25519"
    )
    try:
        raise ValueError(secrets)
    except ValueError:
        arguments = (secrets, "\n\x1b[2J")
        record = logging.LogRecord("", logging.INFO, "", 0, "%s %s", arguments, sys.exc_info())
    written = Formatter(as_json=as_json).format(record)
    assert "ssss" not in written and "\x1b" not in written
    assert written.count(KEY) == 4
    first = written.split("\n")[0]
    if as_json:
        assert json.loads(first)["message"].endswith("\n\x1b[2J")
    else:
        assert first.endswith(r"\n\x1b[2J")


@pytest.mark.parametrize(
    ("host", "ips", "offered"),
    [
        ("0.0.0.0", {"lo": "127.0.0.1"}, ["127.0.0.1"]),
        ("0.0.0.0", {"docker0": "172.17.0.1", "eth0": "10.0.0.2"}, ["10.0.0.2", "172.17.0.1"]),
        ("0.0.0.0", {"a": "169.254.0.2", "b": "10.0.0.2"}, ["10.0.0.2", "169.254.0.2"]),
        ("0.0.0.0", {"a": ("fd00::2", 0, 0), "b": "10.0.0.2"}, ["10.0.0.2"]),
        ("::", {"a": ("fe80::2", 0, 1), "b": ("fd00::2", 0, 0)}, ["fd00::2"]),
        ("pub.example", {"eth0": "10.0.0.2"}, ["pub.example"]),
    ],
)
def test_the_hosts_that_a_peer_can_dial_come_best_first(host, ips, offered, monkeypatch):
    adapters = [ifaddr.Adapter(name, name, [ifaddr.IP(ip, 24, "")]) for name, ip in ips.items()]
    monkeypatch.setattr(ifaddr, "get_adapters", lambda: adapters)
    assert dialable_hosts(host) == offered


@pytest.mark.slow
def test_serve_says_where_it_is_logs_json_and_stops_on_sigint(homes):
    ann = homes("ann")
    ann.path.mkdir()
    (ann.path / "config.toml").write_text('external = "pub.example:1"')
    served = ann.serve(env=os.environ | {"EBT_NODE_LOGGING_FORMAT": "json"})
    assert served.ready == {
        "id": ann.id,
        "address": f"net:pub.example:1~shs:{ann.id[1:45]}",
        "http": f"http://127.0.0.1:{int(served.http.rpartition(':')[2])}",
        "libp2p": None,
        "ws": None,
    }
    assert ann.one("dashboard")["url"].startswith(f"{served.http}/signin?code=")
    proxied = ann.one("dashboard", "--url", "https://pub.example/node/")["url"]
    assert proxied.startswith("https://pub.example/node/signin?code=")
    assert "not the dashboard's URL" in ann.fails("dashboard", "--url", "pub.example")
    assert f"process {served.process.pid}" in ann.fails("serve", "--listen", "127.0.0.1:0")
    served.process.send_signal(signal.SIGINT)
    assert (served.process.wait(PATIENCE_SECONDS), served.process.stdout.read()) == (0, b"")
    assert [json.loads(line)["message"] for line in served.log.splitlines()][-1] == "stopped"
    assert served.token not in served.log


@pytest.mark.slow
def test_a_port_in_use_and_a_wrong_peer_each_get_one_line(homes):
    ann, served = homes("ann"), homes("bob").serve()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place, free = f"127.0.0.1:{taken.getsockname()[1]}", "127.0.0.1:0"
        assert "in use" in ann.fails("serve", "--listen", place, "--http", free)
        assert "in use" in ann.fails("serve", "--listen", free, "--http", place)
    assert "refused" in ann.fails("sync", f"net:{place}~shs:{served.id[1:45]}")
    assert "network" in ann.fails("sync", served.address, "--caps", KEY)
    assert "key" in ann.fails("sync", served.address.replace(served.id[1:45], ann.id[1:45]))
    assert "net:HOST:PORT" in ann.fails("sync", place)


@pytest.mark.slow
def test_a_sync_that_brings_nothing_names_the_follow_that_is_missing(homes):
    ann, bob = homes("ann"), homes("bob")
    served = ann.serve()
    ann.run("publish", "hi")
    assert f"`ebt-node follow {served.id}`" in bob.run("sync", served.address).stdout
    bob.run("append", "sensor", 1)  # Its peer may then be a mere relay.
    assert "follow" not in bob.run("sync", served.address).stdout


@pytest.mark.slow
def test_a_running_node_refuses_an_upload_in_its_middle_with_the_cause(homes):
    ann = homes("ann")
    ann.serve()
    assert "the blob is larger" in ann.fails("blob", "add", "-", input=bytes(20 << 20))


def test_a_command_leaves_logging_as_it_found_it(caplog):
    with logging_to_stderr(Logging(level="error")):
        logging.getLogger("ebt_node").warning("unheard")
    logging.getLogger("ebt_node").warning("heard")
    assert caplog.messages == ["heard"]


def test_it_stops_cleanly_though_it_was_started_with_no_standard_input(homes):
    served = homes("ann").serve(preexec_fn=lambda: os.close(0))
    served.process.terminate()
    assert served.process.wait(PATIENCE_SECONDS) == 0
