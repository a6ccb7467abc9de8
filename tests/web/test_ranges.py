"""Parts of blobs and attachments over HTTP."""

import os

import aiohttp
import pytest

from ebt_node.node.blobs import attachments
from ebt_node.storage.blobs.blob_files import BlobFolder
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.formats import attachments as table
from tests.support.counting import calls_to

DATA = os.urandom(3500)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(attachments, "MAX_COMMON_BYTES", 1000)


async def attach(api, **options):
    return (await api.node.append("camera", 1, attach=[DATA], **options)).attachments[0].id


@pytest.fixture(params=["blob", "public attachment", "private attachment"])
async def id(api, request):
    if request.param == "blob":
        return await api.node.add_blob(DATA)
    return await attach(api, public=request.param.startswith("public"))


async def get(api, id, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    async with api.client.get("/api/blob", params={"id": id}, headers=headers) as answer:
        return answer.status, answer.headers, await answer.read()


async def test_a_range_gives_those_bytes_and_no_others(api, id):
    for asked, first, last in [
        ("0-0", 0, 0),
        ("983-984", 983, 984),
        ("999-1000", 999, 1000),
        ("1000-1999", 1000, 1999),
        ("500-", 500, 3499),
        ("0-", 0, 3499),
        ("3499-99999999999999999999", 3499, 3499),
        ("-600", 2900, 3499),
        ("-9999", 0, 3499),
    ]:
        status, headers, body = await get(api, id, Range=f"bytes={asked}")
        assert (status, headers["Content-Range"]) == (206, f"bytes {first}-{last}/3500")
        assert body == DATA[first : last + 1]


async def test_a_range_past_the_end_is_refused_and_an_odd_one_is_ignored(api, id):
    for asked in ("bytes=3500-", "bytes=4000-5000", "bytes=-0"):
        status, headers, body = await get(api, id, Range=asked)
        assert (status, headers["Content-Range"]) == (416, "bytes */3500") and b"bad_range" in body
    for asked in ("bytes=0-1,5-6", "bytes=9-2", "lines=1-2", "bytes=-", f"bytes={'9' * 5000}-"):
        status, headers, body = await get(api, id, Range=asked)
        assert (status, headers["Content-Length"], body) == (200, "3500", DATA)


async def test_the_id_is_the_etag(api, id):
    _, headers, _ = await get(api, f" '{id}' ")
    etag = f'"{id}"'
    assert (headers["ETag"], headers["Accept-Ranges"]) == (etag, "bytes")
    assert (await get(api, id, Range="bytes=-1", If_Range=etag))[::2] == (206, DATA[-1:])
    for other in ('"other"', f"W/{etag}", "Wed, 21 Oct 2015 07:28:00 GMT"):
        assert (await get(api, id, Range="bytes=-1", If_Range=other))[::2] == (200, DATA)
    assert (await get(api, id, If_None_Match=f'"other", W/{etag}'))[::2] == (304, b"")
    assert (await get(api, id, If_None_Match='"other"'))[0] == 200


async def test_an_empty_blob_has_no_range(api):
    id = await api.node.add_blob(b"")
    assert (await get(api, id, Range="bytes=0-"))[0] == 416
    assert (await get(api, id, Range="bytes=-5"))[::2] == (200, b"")


async def test_only_the_pieces_of_the_range_are_read_also_for_a_read_only_token(api, monkeypatch):
    id, token = await attach(api), await api.node.create_token(read_only=True)
    reads = calls_to(monkeypatch, BlobStore, "read_whole")
    answer = await get(api, id, Range="bytes=-10", Authorization=f"Bearer {token}")
    assert answer[::2] == (206, DATA[-10:]) and len(reads) == 1


async def test_a_damaged_piece_is_never_served(api):
    id = await attach(api, public=True)
    files = (path for _, path in BlobFolder(api.home.blobs).files())
    next(path for path in files if path.read_bytes() == DATA[1000:2000]).write_bytes(bytes(1000))
    assert (await get(api, id, Range="bytes=1500-1501"))[0] == 404


async def test_a_file_that_is_not_as_its_author_says_never_arrives_whole(api, monkeypatch):
    def with_a_false_digest(name, size, digest, key, pieces):
        return table.AttachedFile(name, size, bytes(32), key, pieces)

    monkeypatch.setattr(attachments, "AttachedFile", with_a_false_digest)
    with pytest.raises(aiohttp.ClientPayloadError):
        await get(api, await attach(api))
