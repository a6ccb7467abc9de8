"""A body that is cut, going in or out, never passes for whole. A bad one is refused at once."""

import http.client
import json
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from tests.support.commands import PATIENCE_SECONDS

pytestmark = pytest.mark.slow

# More than any refusal needs. The sender then falls silent, so waiting for the end waits for ever.
START = bytes(48 << 20)


def begin(served, line, size=0):
    connection = socket.create_connection(("127.0.0.1", urlsplit(served.http).port))
    connection.settimeout(PATIENCE_SECONDS)
    head = f"Host: localhost\r\nAuthorization: Bearer {served.token}\r\nContent-Length: {size}"
    connection.sendall(f"{line}\r\n{head}\r\n\r\n".encode())
    return connection


def test_a_command_is_refused_before_its_input_ends(homes):
    ann = homes("ann")
    ann.serve()
    for words in (["blob", "add"], ["import"]):
        command = ann.start(*words, "-", bufsize=0)
        with suppress(BrokenPipeError):
            command.stdin.write(START)
        assert command.wait(PATIENCE_SECONDS) == 1
        assert b"Traceback" not in (said := command.stderr.read()) and b"stopped" not in said


def test_a_request_is_refused_before_its_body_ends(homes):
    served = homes("ann").serve()
    for path, size, start, status in (
        ("/api/blobs", 8 << 30, START, 400),
        ("/api/import", 8 << 30, START, 400),
        ("/api/publish", 8 << 30, START, 413),
        ("/api/import", 65 << 30, b"", 413),
    ):
        with begin(served, f"POST {path} HTTP/1.1", size) as connection:
            with suppress(ConnectionError):
                connection.sendall(start)
            answer = http.client.HTTPResponse(connection)
            answer.begin()
            assert answer.status == status, path
            assert json.load(answer)["error"]["message"]


def test_an_upload_that_is_cut_or_stalled_stores_nothing_and_lets_the_node_stop(homes):
    ann, bob = homes("ann"), homes("bob")
    bob.run("publish", "hello")
    archive = bob.run("export").stdout.encode()
    served = ann.serve()
    with begin(served, "POST /api/import HTTP/1.1", len(archive) + 1) as cut:
        cut.sendall(archive)
    stalled = ann.start("import", "-", bufsize=0)
    stalled.stdin.write(archive * 5000)  # More than a pipe holds, so it is under way.
    assert ann.one("status")["messages"] == 0
    served.stop()
    assert stalled.wait(PATIENCE_SECONDS) == 1
    assert ann.one("status")["messages"] == 0


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/1.0"])
def test_a_stream_that_the_node_cuts_short_is_an_error_to_its_reader(homes, version):
    ann = homes("ann")
    served = ann.serve()
    with (
        begin(served, f"GET /api/subscribe?topic=chat&count=1 {version}") as first,
        begin(served, f"GET /api/subscribe?topic=chat&count=2 {version}") as second,
    ):
        whole, cut = map(http.client.HTTPResponse, (first, second))
        whole.begin()
        cut.begin()
        ann.run("broadcast", "chat", "hi")
        assert json.load(whole)["text"] == "hi"
        served.stop()
        with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
            cut.read()
