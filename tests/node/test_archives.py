"""Export and import through a node."""

import gzip
import io
import json
import random

import pytest

from ebt_node import ImportResult, InvalidInputError, NotFoundError, StorageError
from ebt_node.storage.archive import sorting
from ebt_node.storage.archive.ndjson import archive_line
from tests.support.nodes import collect, holds, post
from tests.support.public_data import public_file
from tests.support.signed import ANN, BOB, SENSOR, blocks, posts


def lines_of(records):
    return [archive_line(record.feed, record.body, 0) for record in records]


async def take(node, lines):
    rejected = {}
    result = await node.import_archive(
        io.BytesIO(b"".join(lines)), on_rejected=rejected.__setitem__
    )
    return result, rejected


@pytest.fixture(params=[1, sorting.BATCH_BYTES], ids=["tiny batches", "one batch"])
def any_batches(request, monkeypatch):
    monkeypatch.setattr(sorting, "BATCH_BYTES", request.param)


@pytest.mark.parametrize("name", ["all.ndjson", "all.ndjson.gz"])
async def test_an_export_imports_whole_and_a_second_time_adds_nothing(nodes, tmp_path, name):
    ann, bob = await nodes.several(2)
    await ann.publish_many(map(post, range(1200)))
    await ann.append("sensor", 1, b"two", public=True)
    assert await ann.export_archive(tmp_path / name) == 1203
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b" if "gz" in name else b'{"key"')
    assert await bob.import_archive(tmp_path / name) == ImportResult(1203, 0, 0)
    assert await bob.import_archive(tmp_path / name) == ImportResult(0, 1203, 0)
    assert await collect(bob.read(ann.id)) == await collect(ann.read("me"))
    assert [entry.value async for entry in bob.read(ann.id, log="sensor")] == [1, b"two"]


async def test_order_and_repeats_do_not_matter(nodes, any_batches):
    lines = lines_of(posts(30) + posts(20, BOB))
    lines += [archive_line(SENSOR, body, 0) for body in blocks(range(10), badly_signed=(3, 4))]
    lines += lines[10:15]
    random.Random(1).shuffle(lines)
    node = await nodes.start()
    assert await take(node, lines) == (ImportResult(60, 5, 0), {})
    assert await node.clock() == {ANN.id: 30, BOB.id: 20, SENSOR: 10}


async def test_a_bad_message_costs_only_itself_and_what_depends_on_it(nodes, any_batches):
    lines = lines_of(posts(4) + posts(2, BOB))
    lines[2] = lines[2].replace(b"hello", b"jello")
    node = await nodes.start()
    result, rejected = await take(node, [*lines, b"{not json\n"])
    assert result == ImportResult(4, 0, 3)
    assert "signature" in rejected[3]
    assert "3 is missing" in rejected[4]
    assert "JSON" in rejected[7]
    assert await node.clock() == {ANN.id: 2, BOB.id: 2}


async def test_a_forgery_that_shares_its_id_does_not_displace_the_real_message(nodes, any_batches):
    lines = lines_of(posts(3, text="é"))
    forged = lines[1].replace("é".encode(), "ǩ".encode())  # The same low byte, so the same id.
    misfiled = json.dumps(json.loads(lines[2]) | {"key": json.loads(lines[0])["key"]})
    node = await nodes.start()
    result, rejected = await take(node, [forged, misfiled.encode() + b"\n", *lines])
    assert result == ImportResult(3, 0, 2)
    assert "signature" in rejected[1]
    assert '"key"' in rejected[2]
    assert [m.content["text"] async for m in node.read(ANN.id)] == ["é 1", "é 2", "é 3"]


async def test_blocks_that_no_signature_covers_are_not_stored(nodes, any_batches):
    lines = [archive_line(SENSOR, body, 0) for body in blocks(range(5), badly_signed=(1, 3, 4))]
    node = await nodes.start()
    result, rejected = await take(node, lines)
    assert (result, sorted(rejected)) == (ImportResult(3, 0, 2), [4, 5])


async def test_the_second_branch_of_a_fork_is_rejected_as_such(nodes, any_batches):
    node = await nodes.start()
    result, rejected = await take(node, lines_of(posts(3) + posts(3, text="other")))
    assert (result, sorted(rejected)) == (ImportResult(3, 0, 3), [4, 5, 6])
    assert all("another branch" in cause for cause in rejected.values())
    assert (await node.status()).forks == 1


async def test_what_is_imported_goes_to_connected_peers(nodes):
    hub, bob = await nodes.several(2)
    await bob.request(ANN.id)
    await bob.connect(hub.address)
    await bob.caught_up(hub.id)
    await take(hub, lines_of(posts(3)))
    await holds(bob, ANN.id, 3)
    assert await collect(bob.read(ANN.id)) == await collect(hub.read(ANN.id))


async def test_export_takes_only_the_feeds_named_and_destroys_nothing(nodes, tmp_path):
    node, output = await nodes.start("home"), tmp_path / "out.gz"
    await take(node, lines_of(posts(3) + posts(2, BOB)))
    assert await node.export_archive(output, BOB.id) == 2
    with pytest.raises(NotFoundError):
        await node.export_archive(output, "me")
    with pytest.raises(InvalidInputError, match="own files"):
        await node.export_archive(tmp_path / "home" / "secret")
    with pytest.raises(StorageError, match="No such file"):
        await node.export_archive(tmp_path / "nowhere" / "out")
    assert gzip.decompress(output.read_bytes()).count(b"\n") == 2


@pytest.mark.parametrize("name", ["tricky.ndjson", "planetary-test-feeds.ndjson"])
async def test_real_feeds_import_with_the_same_ids(nodes, name):
    path, node = public_file(name), await nodes.start()
    keys = {json.loads(line)["key"] for line in path.read_bytes().split(b"\n") if line.strip()}
    result = await node.import_archive(path)
    assert (result.imported, result.rejected) == (len(keys), 0)
    assert {change.message.id async for change in node.changes()} == keys
