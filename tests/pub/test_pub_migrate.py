"""Moving in from an `.ssb` folder."""

import json
import os
import shutil

import pytest

from ebt_node import InvalidInputError, PublishRefusedError
from tests.support.nodes import post
from tests.support.pub import holds_blob
from tests.support.public_data import public_file
from tests.support.signed import ANN, BOB, posts
from tests.support.ssb_folders import blob_path, dot_ssb, flume_log, snapshot


async def move(nodes, folder, **options):
    node, problems = await nodes.start("pub", secret=folder / "secret", **options), []
    return node, await node.move_in(folder, on_problem=problems.append), problems


@pytest.mark.parametrize("place", ["flume/log.offset", "db2/log.bipf"])
async def test_each_sample_log_gives_the_ids_of_the_sample_archive(nodes, tmp_path, place):
    folder, log = dot_ssb(tmp_path), public_file(f"sample-300.{place.partition('/')[2]}")
    (folder / place).parent.mkdir(exist_ok=True)
    shutil.copy(log, folder / place)
    node, moved, problems = await move(nodes, folder)
    lines = public_file("sample-300.ndjson").read_bytes().strip().split(b"\n")
    held = [change.message.id async for change in node.changes()]
    assert sorted(held) == sorted(json.loads(line)["key"] for line in lines)
    assert (moved.imported, moved.rejected, moved.deleted, problems) == (300, 0, 0, [])


async def test_all_comes_over_the_folder_is_untouched_and_publishing_is_held(nodes, tmp_path):
    folder = dot_ssb(tmp_path, flume_log(posts(5) + posts(3, BOB)), [b"one", b"two"])
    before = snapshot(folder)
    node, moved, problems = await move(nodes, folder, settings={"pub": {"blob_budget": 1}})
    assert (moved.id, moved.imported, moved.blobs, moved.held) == (ANN.id, 8, 2, True)
    assert problems == moved.notes == []
    assert await node.clock() == {ANN.id: 5, BOB.id: 3}
    assert await holds_blob(node, b"two")
    again = await node.move_in(folder)
    assert (again.imported, again.duplicates, again.blobs) == (0, 8, 2)
    assert snapshot(folder) == before

    await nodes.stop(node)
    node = await nodes.start("pub")
    with pytest.raises(PublishRefusedError):
        await node.publish(post())


async def test_a_torn_log_comes_over_up_to_the_tear_and_a_peer_supplies_the_rest(nodes, tmp_path):
    (tmp_path / "whole").write_bytes(flume_log(posts(5)))
    node, moved, problems = await move(nodes, dot_ssb(tmp_path, flume_log(posts(5))[:-100]))
    assert (moved.imported, moved.rejected) == (4, 1)
    (problem,) = problems
    assert problem.startswith("flume/log.offset, record 5: the log is torn")
    member = await nodes.start()
    await member.import_archive(tmp_path / "whole")
    await node.sync(member.address)
    assert (await node.publish(post())).sequence == 6


async def test_deleted_records_and_what_they_cut_off_are_reported(nodes, tmp_path):
    log = flume_log(posts(5) + posts(3, BOB), deleted={3, 8})
    node, moved, problems = await move(nodes, dot_ssb(tmp_path, log))
    assert await node.clock() == {ANN.id: 2, BOB.id: 2}
    assert (moved.deleted, moved.rejected, len(problems)) == (2, 2, 2)
    assert all("3 is missing" in problem for problem in problems)
    assert "2 records had been deleted" in moved.notes[0]


async def test_only_sound_blobs_come_over(nodes, tmp_path):
    folder = dot_ssb(tmp_path, b"", [b"good", b"damaged", b"much too large", b"a pipe"])
    blob_path(folder, b"damaged").write_bytes(b"dmg")
    blob_path(folder, b"a pipe").unlink()
    os.mkfifo(blob_path(folder, b"a pipe"))
    blob_path(folder, b"good").with_name(".DS_Store").touch()
    node, moved, problems = await move(nodes, folder, settings={"pub": {"max_blob_bytes": 10}})
    assert (moved.blobs, moved.blobs_rejected) == (1, 2)
    assert sorted(problem.split()[1] for problem in problems) == ["damaged:", "larger"]
    assert await holds_blob(node, b"good")


async def test_a_missing_log_is_pointed_out(nodes, tmp_path):
    _, moved, _ = await move(nodes, dot_ssb(tmp_path))
    (note,) = moved.notes
    assert "no flume" in note


async def test_another_identity_or_folder_is_refused_before_anything_is_stored(nodes, tmp_path):
    folder, node = dot_ssb(tmp_path, flume_log(posts(1))), await nodes.start()
    for path, cause in ((folder, "belongs to"), (folder / "flume", "no file named secret")):
        with pytest.raises(InvalidInputError, match=cause):
            await node.move_in(path)
    assert await node.clock() == {}


@pytest.mark.slow
def test_the_command_reports_damage_and_never_makes_its_home_in_the_folder(homes, tmp_path):
    folder = dot_ssb(tmp_path, flume_log(posts(60), deleted={3}), [b"one"])
    before = snapshot(folder)
    for inside in ("dot-ssb", "dot-ssb/new"):
        assert "must stay as it is" in homes(inside).fails("move-in", folder)
    done = homes("pub").run("move-in", folder, "--json", status=1)
    assert json.loads(done.stdout).items() >= {"id": ANN.id, "imported": 2, "blobs": 1}.items()
    for words in ("record 4:", "and 7 more problems", "Publishing is held", "left out 57 records"):
        assert words in done.stderr
    assert snapshot(folder) == before


@pytest.mark.parametrize("level", range(3))
async def test_blobs_in_a_folder_that_cannot_be_listed_are_not_passed_over(nodes, tmp_path, level):
    folder = dot_ssb(tmp_path, b"", [b"picture"])
    closed = blob_path(folder, b"picture").parents[level]
    closed.rename(tmp_path / "away")
    closed.symlink_to(tmp_path / "a disk that is not mounted")
    _, moved, (problem,) = await move(nodes, folder)
    assert (moved.blobs, moved.blobs_rejected) == (0, 1)
    assert problem.startswith(f"{closed.relative_to(folder)}: cannot be listed")
