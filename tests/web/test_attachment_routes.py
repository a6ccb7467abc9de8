"""Attachments over HTTP, and through the attached client."""

import os

import pytest

from ebt_node import InvalidInputError, Node
from tests.support.nodes import collect

PHOTO = os.urandom(600_000)


async def test_files_go_in_as_base64_or_as_the_body_and_come_back_by_their_id(api):
    files = [{"name": "hi.txt", "data": "aGk="}]
    await api.post("/api/append", {"log": "camera", "values": [1], "attach": files})
    query = {"log": "camera", "value": '{"door": 3}', "name": "photo.jpg", "expect": 2}
    for _ in range(2):
        async with api.client.post("/api/append/file", params=query, data=PHOTO) as answer:
            assert await answer.json() == {"log": "camera", "sequence": 2}

    entries = await collect(api.node.read("me", log="camera"))
    assert [entry.value for entry in entries] == [1, {"door": 3}]
    for entry, name, data in zip(entries, ["hi.txt", "photo.jpg"], [b"hi", PHOTO], strict=True):
        (file,) = entry.to_json()["attachments"]
        assert (file["name"], file["size"]) == (name, len(data))
        async with api.client.get("/api/blob", params={"id": file["id"]}) as answer:
            assert await answer.read() == data
    assert [blob["reason"] for blob in await api.get("/api/blobs")] == ["attached"] * 2


@pytest.mark.parametrize(
    "file", ["/etc/hostname", {"path": "/etc/hostname"}, {"name": "a", "data": "not base64"}]
)
async def test_no_local_path_is_taken(api, file):
    await api.post("/api/append", {"log": "camera", "values": [1], "attach": [file]}, status=400)
    assert await api.node.clock() == {}


async def test_an_attached_node_sends_its_files_and_reads_them_back(api, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    async with Node.attach(api.home.path) as node:
        entry = await node.append("camera", b"raw", attach=[tmp_path / "photo.jpg", b"", b"hi"])
        assert await collect(node.read("me", log="camera")) == [entry]
        assert [await node.get_blob(one.id) for one in entry.attachments] == [PHOTO, b"", b"hi"]
        with pytest.raises(InvalidInputError, match="private for good"):
            await node.append("camera", 1, attach=[PHOTO], public=True)
        assert len(await node.blobs()) == 3
