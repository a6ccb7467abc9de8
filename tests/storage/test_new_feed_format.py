"""A feed format that the package knows nothing of, added in this file by one registration."""

import io
import json
import struct
from hashlib import sha256

import pytest

from ebt_node import Entry, Fork, Node
from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.formats import registry
from ebt_node.storage.formats.feed_format import FeedFormat
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import write_secret
from ebt_node.storage.keys.signatures import verifies
from tests.support.damage import run_sql, spoil, store_of
from tests.support.nodes import collect, post
from tests.support.signed import ANN

# A record is this header (a tag, the author, the sequence, the previous id), text, a signature.
HEADER = struct.Struct(">4s32sI32s")


class Diary(FeedFormat):
    def owns(self, key):
        return key.format == "diary" and key.name is None

    def parse(self, body):
        if len(body) < HEADER.size + 64 or not body.startswith(b"dear"):
            raise InvalidMessageError("not a page of a diary")
        _, author, sequence, previous = HEADER.unpack_from(body)
        feed, digest = f"{ids.feed_id(author)}:diary", sha256(body).digest()
        return Record(feed, sequence, sequence, digest, previous if sequence > 1 else None, body)

    def verify(self, body):
        record = self.parse(body)
        if not verifies(body[4:36], body[-64:], body[:-64]):
            raise InvalidMessageError("the page is forged")
        return record

    def decode(self, body, received, reverse):
        record, text = self.parse(body), body[HEADER.size : -64].decode(errors="replace")
        yield Entry(*ids.split_key(record.feed), record.first, received, text)


registry.register(Diary())

DIARY = f"{ANN.id}:diary"
TEXTS = ["rain", "more rain", "sun"]


def pages(texts, identity=ANN):
    bodies, previous = [], bytes(32)
    for sequence, text in enumerate(texts, 1):
        unsigned = HEADER.pack(b"dear", identity.public_key, sequence, previous) + text.encode()
        bodies.append(unsigned + identity.sign(unsigned))
        previous = sha256(bodies[-1]).digest()
    return bodies


def archive(bodies):
    return io.BytesIO(b"".join(archive_line(DIARY, body, 0) for body in bodies))


async def texts_at(node, **span):
    return [entry.value async for entry in node.read(DIARY, **span)]


@pytest.fixture
async def ann(nodes, tmp_path):
    """The diary's author, who has written it and one post."""
    (tmp_path / "ann").mkdir()
    write_secret(tmp_path / "ann" / "secret", ANN)
    node = await nodes.start("ann")
    await node.publish(post(), force=True)
    assert (await node.import_archive(archive(pages(TEXTS)))).imported == 3
    return node


async def test_its_feeds_are_replicated_read_verified_exported_and_imported(nodes, ann):
    bob, cat = await nodes.start("bob"), await nodes.start()
    await bob.request(DIARY)
    await bob.sync(ann.address)
    assert await texts_at(bob) == TEXTS
    assert await texts_at(bob, reverse=True, limit=2) == ["sun", "more rain"]
    verified = await bob.verify()
    assert (verified.damage, verified.messages, verified.unchecked) == ([], 4, [])

    exported = io.BytesIO()
    await bob.export_archive(exported)
    assert (await cat.import_archive(io.BytesIO(exported.getvalue()))).imported == 4
    assert await texts_at(cat) == TEXTS


async def test_it_is_fetched_only_while_it_is_requested(nodes, ann):
    bob = await nodes.start(logs=["*"])
    await bob.follow(ann.id)
    await bob.request(DIARY)
    await bob.request(DIARY, stop=True)
    await bob.sync(ann.address)
    assert await bob.clock() == {bob.id: 1, ann.id: 1}


async def test_a_forged_record_in_an_archive_is_refused(nodes):
    bob, causes = await nodes.start(), []
    first, second, _ = pages(TEXTS)
    forged = archive([first, second.replace(b"more", b"less")])
    await bob.import_archive(forged, on_rejected=lambda *rejected: causes.append(rejected))
    assert causes == [(2, "the page is forged")]
    assert await texts_at(bob) == ["rain"]


async def test_a_forged_record_from_a_peer_is_refused(nodes, ann):
    await nodes.stop(ann)
    spoil(store_of(nodes, "ann"), DIARY, 2, mend_checksum=True)
    ann, bob = await nodes.start("ann"), await nodes.start()
    await bob.request(DIARY)
    (refusal,) = (await bob.sync(ann.address)).refused
    assert DIARY in refusal and "the page is forged" in refusal
    assert await texts_at(bob) == ["rain"]

    assert [str(damage) for damage in (await ann.verify(repair=True)).damage] == [
        f"{DIARY}, from sequence 2: the page is forged"
    ]
    assert await texts_at(ann) == ["rain"]


async def test_its_forks_are_proved(nodes):
    bob = await nodes.start()
    for texts in (TEXTS, ["rain", "snow"]):
        await bob.import_archive(archive(pages(texts)))
    (fork,) = await bob.forks()
    assert (fork.feed, fork.sequence) == (DIARY, 2)
    assert Fork.check(fork) == fork


async def test_a_key_in_an_unknown_format_is_refused_by_name(nodes):
    with pytest.raises(InvalidInputError, match="ledger has a feed format that this program lacks"):
        await (await nodes.start()).request(f"{ANN.id}:ledger")


async def test_a_feed_in_an_unknown_format_outlives_a_salvage_and_a_restore(nodes, ann, tmp_path):
    await nodes.stop(ann)
    store, unknown = store_of(nodes, "ann"), f"{ANN.id}:ledger"
    run_sql(store, "UPDATE feeds SET key = ? WHERE key = ?", unknown, DIARY)
    run_sql(store, "DROP INDEX gaps_in_order")
    repaired = await Node(tmp_path / "ann").verify(repair=True)
    assert repaired.set_aside and repaired.unchecked == [unknown]

    ann = await nodes.start("ann")
    await ann.backup(tmp_path / "backup")
    await Node(tmp_path / "copy").restore(tmp_path / "backup")
    assert [change.message.author for change in await collect(ann.changes())] == [ANN.id]
    bodies = "SELECT body FROM records JOIN feeds ON id = feed WHERE key = ?"
    assert run_sql(store_of(nodes, "copy"), bodies, unknown) == list(zip(pages(TEXTS)))


# The command runs in a process of its own, in which the format is not registered.


@pytest.mark.slow
async def test_a_peer_without_the_format_declines_it_and_replicates_the_rest(ann, homes):
    served = homes("old").serve()
    served.home.run("follow", ann.id)
    await ann.request(DIARY, f"{served.id}:diary")
    await ann.sync(served.address)
    assert served.home.one("clock") == {served.id: 1, ann.id: 1}


@pytest.mark.slow
async def test_a_program_without_the_format_reports_its_feeds_and_keeps_them(nodes, ann, homes):
    bob, home = await nodes.start("bob"), homes("bob")
    await bob.request(ann.id, DIARY)
    await bob.sync(ann.address)
    await bob.import_archive(archive(pages(["rain", "snow"])))
    await nodes.stop(bob)
    spoil(store_of(nodes, "bob"), ann.id, 1)

    repaired = home.one("verify", "--repair")
    assert [damage["feed"] for damage in repaired["damage"]] == [ann.id]
    assert repaired["unchecked"] == [DIARY]
    assert [fork["feed"] for fork in home.json("forks")] == [DIARY]
    exported = home.run("export").stdout
    assert [json.loads(line)["sequence"] for line in exported.splitlines()] == [1, 2, 3]
    refusal = homes("new").run("import", "-", input=exported, status=1).stderr
    assert f"{DIARY} has a feed format that this program lacks" in refusal

    served = home.serve()
    await ann.import_archive(archive(pages([*TEXTS, "wind"])))
    await ann.sync(served.address)
    assert home.one("clock") == {ann.id: 1, DIARY: 3}
    served.stop()

    bob = await nodes.start("bob")
    await bob.sync(ann.address)
    assert await texts_at(bob) == [*TEXTS, "wind"]
    assert len(await bob.forks()) == 1
