"""`append --attach`, `blob get`, `blob list` and `blob gc`, as typed."""

import os

import pytest

pytestmark = pytest.mark.slow


def test_a_file_is_attached_shown_and_written_out(homes, tmp_path):
    ann, photo, copy = homes("ann"), tmp_path / "photo\x1b.jpg", tmp_path / "copy"
    photo.write_bytes(os.urandom(1000))
    appended = ann.one("append", "camera", "3", "--attach", photo, "--attach", "-", input="piped")
    assert appended == {"log": "camera", "sequence": 1}

    first, second = ann.one("read", "me", "--log", "camera")["attachments"]
    assert (first["name"], first["size"], second["size"]) == ("photo_.jpg", 1000, 5)
    assert first["id"] in ann.run("read", "me", "--log", "camera").stdout
    ann.run("blob", "get", first["id"], "--output", copy)
    assert copy.read_bytes() == photo.read_bytes()
    assert ann.one("blob", "gc") == {"blobs": 0, "bytes": 0}
    assert [blob["reason"] for blob in ann.json("blob", "list")] == ["attached"] * 2
    assert "No such file" in ann.fails("append", "camera", "4", "--attach", tmp_path / "missing")
