"""Feeds, archives and homes for the pipeline's tests, and plain ways to look at a lake."""

import asyncio
import gzip
import random
import shutil
from contextlib import closing
from hashlib import sha256

import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner
from deltalake import DeltaTable, QueryBuilder

from ebt_node import Node
from ebt_node.cli.main import root
from ebt_node.pipeline.places import Place
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.db import database
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import classic, logs
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

MARKUP = "<script>alert(1)</script>"
START_MS = 1_700_000_000_000


def person(name):
    return Identity.from_seed(sha256(str(name).encode()).digest())


def follow(other, **edge):
    return {"type": "contact", "contact": other.id, **(edge or {"following": True})}


def posts(count, text="post"):
    return [{"type": "post", "text": f"{text} {number}"} for number in range(count)]


def chain(author, contents, after=None):
    """Messages with these contents, that follow the record `after`."""
    records = []
    for content in contents:
        previous, sequence = (after.id, after.last + 1) if after else (None, 1)
        after = classic.create(author, previous, sequence, content, START_MS + sequence * 60_000)
        records.append(after)
    return records


def log_chain(author, name, batches, after=None, badly_signed=(), at=START_MS):
    records = []
    for index, values in enumerate(batches):
        previous, first = (after.id, after.last + 1) if after else (None, 1)
        after = logs.create_block(author, name, previous, first, values, at)
        if index in badly_signed:
            after = logs.LOGS.parse(after.body[:-64] + author.sign(b"something else"))
        records.append(after)
    return records


def lines(records):
    return [archive_line(record.feed, record.body, 0) for record in records]


def save(path, records):
    path.write_bytes(b"".join(lines(records)))
    return path


def run_here(*arguments):
    """In this process, so on the shared JVM."""
    words = ["pipeline", *map(str, arguments)]
    return CliRunner().invoke(root, words, catch_exceptions=False).stdout


def on_node(home, work):
    """The result of `await work(node)`."""

    async def run():
        async with Node(home) as node:
            return await work(node)

    return asyncio.run(run())


def stored(home):
    with closing(database.open_reader(home / "store.sqlite")) as db:
        return list(reading.arrivals(db, 0))


def table(lake, name="messages"):
    """A table's rows, without Spark."""
    found = QueryBuilder().register("t", delta(lake, name)).execute("SELECT * FROM t")
    return pa.table(found.read_all()).to_pylist()


def delta(lake, name="messages"):
    return DeltaTable(f"{lake}/{name}", storage_options={"AWS_ALLOW_HTTP": "true"})


def text_of_every_file(lake):
    """Of all the Parquet under a lake, whether or not some table names it, but for Delta's own."""
    places = [one.place for one in Place.at(lake).listing(recursive=True)]
    files = [
        one for one in places if one.name.endswith(".parquet") and "_delta_log" not in one.path
    ]
    return {
        str(file): str(pq.read_table(file.path, filesystem=file.filesystem).to_pylist())
        for file in files
    }


def bodies(lake):
    return sorted(row["block"] or row["text"].encode() for row in table(lake))


def tuples(rows, *names):
    return sorted(tuple(row[name] for name in names) for row in rows)


class Planted:
    """Two shuffled archives with a known number of each fault."""

    def __init__(self, folder):
        self.lake, self.archives = folder / "the lake #1: é", folder / "archives"
        ann, bob, cat, dan, eve, fay, gus = self.people = [person(name) for name in "abcdefg"]
        about = {"type": "about", "about": ann.id, "name": MARKUP + "\u202e\x1b[2J"}
        contacts = [follow(bob), follow(dan), follow(eve, blocking=True)]
        others = [
            about,
            {"type": MARKUP},
            "c2VjcmV0" * 30 + ".box",
            {"type": "post", "text": "Aé😀"},
        ]
        self.ann = chain(ann, [*contacts, *others, *posts(23)])
        self.bob = chain(bob, [follow(cat), follow(gus), follow(gus, following=False), *posts(7)])
        self.cat = chain(cat, [follow(fay), *posts(9)])
        # Dan forks at 6, and what he says after that counts for nothing.
        self.dan = chain(dan, [*posts(7), follow(gus)])
        branch = chain(dan, posts(2, "other"), after=self.dan[4])
        # Eve lacks 4 to 5 and 9, Fay lacks her start, and Gus's fourth names a stranger.
        self.eve = chain(eve, posts(10))
        self.fay = chain(fay, posts(5))
        self.gus = chain(gus, posts(3))
        broken = chain(gus, posts(1), after=self.gus[2]._replace(id=bytes(32)))
        # The second block stands on the third's signature. Nothing vouches for the fifth.
        *self.sensor, unsealed = log_chain(ann, "sensor", [[1, b"2"]] * 5, badly_signed={1, 4})
        self.tail = log_chain(cat, MARKUP, [[1]] * 6)[3:]

        whole = self.ann + self.bob + self.cat + self.sensor + self.tail
        self.loadable = whole + self.dan[:5] + self.eve[:3] + self.gus
        beyond = self.dan[5:] + branch + self.eve[5:8] + self.eve[9:] + self.fay[2:] + broken
        self.valid = self.loadable + beyond
        self.repeated = self.ann[:10] + self.ann[20:] + self.sensor[:1]

        [original], [post] = lines(self.ann[6:7]), lines(self.bob[5:6])
        # "Ł" has the low byte of "A", so this forgery has the id of the real message.
        same_id = original.replace("Aé".encode(), "Łé".encode())
        assert classic.CLASSIC.parse(same_id[same_id.index(b'{"prev') : -16]).id == self.ann[6].id
        wrong_key = post.replace(*(ids.message_id(r.id).encode() for r in self.bob[5:7]))
        forged = post[post.index(b'{"prev') : -16].replace(b"post 2", b"post X") + b"\n"
        self.bad = [same_id, wrong_key, forged, forged, b"{torn\n", b"\xff\xfe\n"]
        self.bad += lines([unsealed])

        self.archives.mkdir()
        self.all_lines = lines(self.valid) + self.bad
        random.Random(1).shuffle(self.all_lines)
        (self.archives / "all.ndjson").write_bytes(b"".join(self.all_lines))
        (self.archives / "some.gz").write_bytes(gzip.compress(b"".join(lines(self.repeated))))

    def copy_of_lake(self, folder):
        return shutil.copytree(self.lake, folder / "lake")
