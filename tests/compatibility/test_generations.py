"""What any release has stored, this version opens whole. Never edit a released generation."""

from importlib.metadata import version

import pytest

from ebt_node import Fork, Node, PublishRefusedError
from ebt_node.node.node import services_of
from tests.support import generations
from tests.support.generations import BLOB, FORKER, FRIEND, OWNER, RELEASES, records_of, state_of
from tests.support.nodes import post

# The one own log of a release that had no `logs` to record.
PUBLIC_LOG = {"sensor": [False, 1, [], {}, None, []]}


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path):
    return generations.unpack(request.param, tmp_path)


def test_this_version_has_a_generation():
    assert version("ebt-node") in RELEASES, "run python -m tests.compatibility.make_generation"


async def test_a_home_opens_whole_and_goes_on(expected, tmp_path):
    records, cursors = expected["records"], expected["cursors"]
    async with Node(tmp_path / "home", redial=False) as node:
        assert await records_of(node) == records
        assert await state_of(node) == expected["state"]
        assert await generations.logs_of(node) == expected.get("logs", PUBLIC_LOG)
        assert await generations.peers_of(node) == expected["peers"]
        assert await node.get_blob(expected["blob"]) == BLOB
        assert [change.cursor async for change in node.changes(cursors[0])] == cursors[1:]
        assert services_of(node).config.hops == 3
        (fork,) = await node.forks()
        assert Fork.check(fork).feed == FORKER.id
        assert records[f"{FRIEND.id}/weather"][0][0] > 1, "only the tail of this log is held"

        assert (await node.publish(post())).value["previous"] == records[OWNER.id][-1][1]
        assert (await node.append("sensor", 1)).sequence == len(records[f"{OWNER.id}/sensor"]) + 1
        assert (await node.verify()).ok


async def test_a_backup_restores_and_holds_publishing(expected, tmp_path):
    node = Node(tmp_path / "new", secret=tmp_path / "home" / "secret", redial=False)
    await node.restore(tmp_path / "backup")
    async with node:
        assert await records_of(node) == expected["records"]
        assert await state_of(node) == expected["state"]
        assert await generations.logs_of(node) == expected.get("logs", PUBLIC_LOG)
        with pytest.raises(PublishRefusedError):
            await node.publish(post())


async def test_an_archive_imports_whole(expected, tmp_path):
    async with Node(None, secret=tmp_path / "home" / "secret") as node:
        assert (await node.import_archive(tmp_path / "archive.ndjson")).rejected == 0
        assert await records_of(node) == expected["records"]
