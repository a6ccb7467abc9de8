"""Stores a home, a backup, an archive and a lake as this version writes them.

Run `.venv/bin/python -m tests.compatibility.make_generation` for each release, and commit the
result. It replaces only the generation that bears the present version's number.
"""

import asyncio
import io
import json
import shutil
import tempfile
import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ebt_node import Node, pipeline
from ebt_node.node.node import services_of
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import row_count
from ebt_node.storage.archive import ndjson
from ebt_node.storage.keys.identity import write_secret
from ebt_node.storage.network import invites
from tests.support import generations
from tests.support.generations import BLOB, FOE, FORKER, FRIEND, GUEST, OWNER
from tests.support.nodes import post
from tests.support.signed import posts
from tests.support.spark import QUICK_SPARK

CONFIG = 'hops = 3\ndisk_budget = "1 GB"\n\n[pub]\nblob_hops = 2\n'


def lines(records):
    return b"".join(ndjson.archive_line(record.feed, record.body, 0) for record in records)


async def fill_home(folder):
    for name, identity in (("home", OWNER), ("friend", FRIEND)):
        (folder / name).mkdir()
        write_secret(folder / name / "secret", identity)
    (folder / "home" / "config.toml").write_text(CONFIG)
    async with (
        Node(folder / "friend", listen="127.0.0.1:0") as friend,
        Node(folder / "home", redial=False) as owner,
    ):
        await friend.publish({"type": "about", "about": FRIEND.id, "name": "Zoë"}, force=True)
        place = {"host": "pub.example", "port": 8008, "key": FRIEND.id}
        await friend.publish({"type": "pub", "address": place})
        await friend.publish_private(post("for the owner"), OWNER.id)
        await friend.share("weather", OWNER.id)
        for reading in range(6):
            await friend.append("weather", {"celsius": reading + 0.5})

        await owner.follow(FRIEND.id, force=True)
        await owner.block(FOE.id)
        await owner.block(GUEST.id, private=True)
        blob = await owner.add_blob(BLOB)
        await owner.publish(post("é 😀") | {"mentions": [{"link": blob}], "number": 1e21})
        await owner.append("sensor", {"celsius": 21.5}, b"raw bytes")
        await owner.append("sensor", None)
        await owner.append("news", "for anyone", public=True)
        await owner.share("sensor", FRIEND.id, FORKER.id)
        await owner.unshare("sensor", FORKER.id)
        await owner.append("sensor", "in a second epoch", attach=[("note.txt", BLOB)])
        for value in range(3):
            await owner.append("outbox", value)
        await owner.trim("outbox", before=2, everywhere=True)
        await owner.share("outbox", FRIEND.id)
        await owner.retain("outbox", until_held_by=[FRIEND.id], entries=1)
        await friend.request(OWNER.id, log="outbox")
        await owner.request(FRIEND.id, log="weather", keep=2)
        await owner.request(FORKER.id)
        for text in ("one history", "another"):
            await owner.import_archive(io.BytesIO(lines(posts(2, FORKER, text))))
        invite = invites.Invite(GUEST.id, 3, 1, 4_000_000_000.0, "a note")
        await services_of(owner).committer.submit(lambda db: invites.add(db, invite, 0))
        await owner.connect(friend.address)
        await owner.caught_up(FRIEND.id)
        await owner.backup(folder / "backup")
        await owner.export_archive(folder / "archive.ndjson")
    async with Node(folder / "home", redial=False) as owner:
        return {
            "records": await generations.records_of(owner),
            "state": await generations.state_of(owner),
            "peers": await generations.peers_of(owner),
            "logs": await generations.logs_of(owner),
            "blob": blob,
            "cursors": [change.cursor async for change in owner.changes()],
        }


def fill_lake(folder):
    faults, lake = folder / "faults.ndjson", folder / "lake"
    forked, gapped = posts(1, FORKER, "another"), posts(3, FOE)[::2]
    faults.write_bytes(lines(forked + gapped) + b"not JSON\n")
    with pipeline.spark_session("local[1]", QUICK_SPARK) as spark:
        pipeline.ingest(spark, lake, folder / "archive.ndjson", faults, as_home=folder / "home")
        pipeline.forget(spark, lake, GUEST.id)
        pipeline.graph(spark, lake, [OWNER.id])
    for name in ("_locks", "_work"):
        shutil.rmtree(lake / name, ignore_errors=True)
    tables = [table for table in Lake(lake).tables.values() if table.exists()]
    for table in tables:
        hide_folder(Path(table.place.path), str(folder))
    return {table.name: row_count(table.snapshot().files) for table in tables}


def hide_folder(table, folder):
    """A table names its sources, and its log its own place, by full paths of this machine."""
    for file in table.glob("*.parquet"):
        rows = pq.read_table(file)
        if "source" in rows.column_names:
            sources = [source.replace(folder, "") for source in rows["source"].to_pylist()]
            place = rows.column_names.index("source")
            pq.write_table(rows.set_column(place, "source", pa.array(sources)), file)
    for commit in (table / "_delta_log").glob("*.json"):
        actions = list(map(json.loads, commit.read_text().replace(folder, "").splitlines()))
        for added in (action["add"] for action in actions if "add" in action):
            if (table / added["path"]).exists():
                added["size"] = (table / added["path"]).stat().st_size
        commit.write_text("".join(f"{json.dumps(action)}\n" for action in actions))


def main():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    target = generations.GENERATIONS / project["project"]["version"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        expected = asyncio.run(fill_home(folder)) | {"lake": fill_lake(folder)}
        for left_out in ("secret", "lock", "lock.holder"):
            (folder / "home" / left_out).unlink(missing_ok=True)
        kept = ("home", "backup", "archive.ndjson", "lake")
        for file in filter(Path.is_file, folder.rglob("*")):
            assert str(folder).encode() not in file.read_bytes(), f"{file} holds a local path"
        target.mkdir(parents=True, exist_ok=True)
        generations.pack(folder, kept, target / "files.tar.xz")
    text = json.dumps(expected, indent=1, ensure_ascii=False)
    (target / "expected.json").write_text(f"{text}\n", "utf-8")
    print(f"Wrote {target}")


if __name__ == "__main__":
    main()
