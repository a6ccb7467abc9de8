"""What users hand over is read, or refused with its cause, and nothing is read without end."""

import asyncio
import base64
import gzip
import io
import json
import os

import pytest
from mnemonic import Mnemonic

from ebt_node import InvalidInputError, Node, StorageError
from tests.support.signed import ANN, BOB, posts
from tests.support.ssb_folders import flume_log

LINES = b"".join(record.body + b"\n" for record in posts(3))
KEY = base64.urlsafe_b64encode(BOB.public_key).decode()
PHRASE = Mnemonic("english").to_mnemonic(ANN.seed)
PRIVATE = base64.b64encode(ANN.seed + ANN.public_key).decode()


class Endless:
    """A pipe that gives `start`, and then `unit` for as long as a reader with a limit would ask."""

    def __init__(self, unit, start=b""):
        self._ahead, self._unit, self._left = start, unit, 64 << 20

    def read(self, size):
        self._left -= size
        assert self._left > 0, "it is read without end"
        self._ahead += self._unit * (size // len(self._unit) + 1) * (len(self._ahead) < size)
        chunk, self._ahead = self._ahead[:size], self._ahead[size:]
        return chunk


@pytest.fixture
async def node():
    async with Node(None) as opened:
        yield opened


@pytest.mark.parametrize(
    "unit",
    [
        b"\0",
        gzip.compress(bytes(1 << 20)),
        b"x",
        b"y\n",
        b"1\n",
        bytes(range(256)),
        pytest.param(b"\n", marks=pytest.mark.slow),
    ],
    ids=["zeros", "zipped zeros", "one line", "words", "numbers", "binary", "blank lines"],
)
async def test_endless_input_that_is_no_archive_is_refused_in_one_line(node, unit):
    named = []
    with pytest.raises(InvalidInputError, match=r"starts with zeros|not start like an archive"):
        await node.import_archive(Endless(unit), on_rejected=lambda *line: named.append(line))
    assert not named


async def test_an_endless_line_ends_an_import_and_what_came_before_is_kept(node):
    done = await node.import_archive(Endless(b"\0", start=LINES))
    assert (done.imported, done.uncounted) == (3, True)


@pytest.mark.slow
def test_eight_gigabytes_of_zeros_are_refused_as_any_kind_of_file(homes, tmp_path):
    zeros, home = tmp_path / "zeros", homes("ann")
    zeros.touch()
    os.truncate(zeros, 8 << 30)
    for words in ("import", "init --secret", "request --file", "append log --file"):
        assert "starts with zeros" in home.fails(*words.split(), zeros)


@pytest.mark.parametrize(
    "data",
    [gzip.compress(LINES)[:-40], flume_log(posts(2))[:-1] + flume_log(posts(50, BOB))],
    ids=["gzip", "log.offset"],
)
async def test_an_import_says_when_damage_hides_the_rest_of_the_file(node, data):
    causes = []
    done = await node.import_archive(
        io.BytesIO(data), on_rejected=lambda _, cause: causes.append(cause)
    )
    assert (done.imported, done.rejected, done.uncounted) == (2, 1, True)
    assert "the rest of the file" in causes[0]


async def test_a_dump_with_decrypted_messages_gives_the_signed_ones(node):
    async with Node(None) as author:
        sent = [await author.publish_private({"type": "post"}, [author.id]) for _ in range(4)]
        await author.export_archive(archive := io.BytesIO())
    records = [json.loads(line) for line in archive.getvalue().splitlines()]
    boxes = [record["value"]["content"] for record in records]
    for record in records:
        record["value"]["content"] = {"type": "post"}
    # As ssb-db, its forerunner and ssb-db2 write them; the last has lost its signed text.
    records[0]["value"] |= {"meta": {"original": {"content": boxes[0]}, "private": True}}
    records[1]["value"] |= {"cyphertext": boxes[1], "private": True, "unbox": "KEY"}
    records[2]["meta"] = {"private": True, "originalContent": boxes[2]}
    records[3]["value"]["private"] = True

    causes = []
    dump = io.BytesIO(json.dumps(records).encode())
    await node.import_archive(dump, on_rejected=lambda _, cause: causes.append(cause))
    held = [(message.id, message.content) async for message in node.read(sent[0].author)]
    assert held == [(message.id, box) for message, box in zip(sent[:3], boxes, strict=False)]
    assert causes == ["it was decrypted, and its signed text is gone; dump with `private: false`"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (f"ssb:feed/bendybutt-v1/{KEY}", "format bendybutt-v1, which is not supported"),
        (f"ssb:feed/buttwoo-v1/{KEY}/{KEY}", "format buttwoo-v1, which is not supported"),
        (BOB.id.replace("ed25519", "ggfeed-v1"), "format ggfeed-v1, which is not supported"),
        (f"%{BOB.id[1:45]}.sha256", "its type is message"),
        (f"ssb:blob/classic/{KEY}", "its type is blob"),
    ],
)
async def test_an_id_of_another_format_or_type_is_named_as_such(node, given, cause):
    with pytest.raises(InvalidInputError, match=cause):
        await node.follow(given)


async def test_the_key_in_a_link_to_a_message_is_ignored_and_never_quoted(node):
    message = await node.publish({"type": "post"})
    assert (await node.get(f"{message.id}?unbox={KEY}")).id == message.id
    with pytest.raises(InvalidInputError, match="format cloaked, which is not") as refusal:
        await node.get(f"{message.id[:45]}.cloaked?unbox={KEY}")
    assert KEY[-10:] not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        PHRASE,
        f"{PHRASE} {Mnemonic('english').to_mnemonic(ANN.public_key)}",
        "\r\n".join(f"{at}. {word.title()}" for at, word in enumerate(PHRASE.split(), 1)),
        f'public_key = "{ANN.id}"\nprivate_key = "{PRIVATE}.ed25519"\n',
    ],
    ids=["24 words", "48 words", "numbered words", "secret.toml"],
)
async def test_the_secrets_of_manyverse_and_solar_are_read(tmp_path, text):
    (tmp_path / "given").write_text(text)
    async with Node(tmp_path / "home", secret=tmp_path / "given") as node:
        assert node.id == ANN.id


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PHRASE.partition(" ")[2], "24 words, not 23"),
        (PHRASE.replace(" ", "x ", 1), "word 1 of the recovery phrase is misspelt"),
        (" ".join(PHRASE.split()[::-1]), "wrong or out of place"),
        (f'public_key = "{BOB.id}"\nprivate_key = "{PRIVATE}.ed25519"', "does not belong"),
    ],
    ids=range(4),
)
async def test_a_faulty_phrase_or_key_makes_no_home_and_is_not_quoted(tmp_path, text, cause):
    (tmp_path / "given").write_text(text)
    with pytest.raises(InvalidInputError, match=cause) as refusal:
        await Node(tmp_path / "home", secret=tmp_path / "given").__aenter__()
    assert PHRASE.split()[0] not in str(refusal.value) and PRIVATE not in str(refusal.value)
    assert not (tmp_path / "home").exists()


async def test_a_secret_is_written_on_a_disk_without_links_or_modes(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchmod", refuse)
    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "given").write_text(PHRASE)
    async with Node(tmp_path / "home", secret=tmp_path / "given"):
        assert PRIVATE in (tmp_path / "home" / "secret").read_text()


@pytest.mark.slow
def test_a_write_of_the_secret_that_is_killed_leaves_no_second_copy(homes, tmp_path):
    given, home = tmp_path / "given", homes("ann")
    given.write_text(json.dumps({"private": PRIVATE}))
    (tmp_path / "sitecustomize.py").write_text("import os\nos.fsync = lambda _: os._exit(9)\n")
    home.run("init", "--secret", given, status=9, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    home.run("init", "--secret", given)
    files = [file for file in home.path.rglob("*") if file.is_file()]
    assert [file.name for file in files if PRIVATE.encode() in file.read_bytes()] == ["secret"]


async def test_an_import_of_a_pipe_ends_when_its_node_closes():
    reading = asyncio.Event()
    async with Node(None) as node:
        work = node.import_archive(Endless(LINES), on_progress=lambda *_: reading.set())
        importing = asyncio.create_task(work)
        await reading.wait()
    with pytest.raises(StorageError, match="the node is closed"):
        await importing


@pytest.mark.slow
def test_the_import_command_says_that_damage_hid_the_rest(homes):
    whole = gzip.compress(b"".join(record.body + b"\n" for record in posts(200)))
    done = homes("ann").run("import", "-", "--json", input=whole[: len(whole) // 2], status=1)
    assert json.loads(done.stdout)["uncounted"] and "hid a part of the file" in done.stderr


async def test_the_key_of_an_encrypted_blob_is_not_dropped_in_silence(nodes):
    ann = await nodes.start()
    with pytest.raises(InvalidInputError, match="that blob is encrypted"):
        await ann.get_blob(f"{await ann.add_blob(b'sealed')}?unbox={'A' * 43}=.boxs")
