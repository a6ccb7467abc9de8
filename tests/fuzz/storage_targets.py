"""The parsers of records, files and what users type."""

import gzip
import io
import json
import sqlite3
import struct
import tempfile
from functools import cache
from pathlib import Path

import msgpack

from ebt_node.config.loading import load_config
from ebt_node.config.origins import parse_origin
from ebt_node.config.pubsub_settings import topic_settings
from ebt_node.config.settings import (
    parse_key_name,
)
from ebt_node.netproto.ssb.blobs import parse_attachment_id
from ebt_node.node.maintenance import ssb_config
from ebt_node.node.tokens import parse_token_file
from ebt_node.storage.archive import ndjson
from ebt_node.storage.db import schema
from ebt_node.storage.encoding import bipf, canonical
from ebt_node.storage.feeds import cursors, forks, indexes, lookup
from ebt_node.storage.files import text_files
from ebt_node.storage.formats import attachments, classic, logs, messages, registry, values
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import box, identity, ids
from ebt_node.web.overview.search import Search
from tests.fuzz.target import Trickle, each, however_split, target, text
from tests.storage.test_ndjson import BIPF, flume
from tests.support.signed import ANN, BOB, SENSOR, blocks, posts

POSTS = [record.body for record in posts(2)]
VALUES = [
    {"a": [1, -2.5, None, True], 7: b"raw"},
    msgpack.ExtType(3, b"x"),
    msgpack.Timestamp(1, 2),
]
BLOCKS = blocks(VALUES)
LINES = [ndjson.archive_line(ANN.id, POSTS[0], 5), ndjson.archive_line(SENSOR, BLOCKS[0], 6)]
JSON = r'{"b":[1e21,-0.0,1.5e-7,9007199254740993,null,true],"1":"\ud800é\n","0":{}}'
BLOB = f"&{ids.to_base64(bytes(32))}.sha256"
CONTENTS = [
    {"type": "contact", "contact": BOB.id, "following": True, "blocking": 0},
    {"type": "about", "about": ANN.id, "name": "Ann", "image": {"link": BLOB}},
    {"type": "pub", "address": {"host": "pub.example", "port": 8008, "key": BOB.id}},
    {"type": "post", "text": BLOB, "mentions": [{"link": BLOB}]},
]
_FOLDER = tempfile.TemporaryDirectory()


def _file(data):
    path = Path(_FOLDER.name) / "input"
    path.write_bytes(data)
    return path


@target("records", JSON, *POSTS)
def canonical_json(data):
    each(data, canonical.loads_unrounded)
    value, compact, pretty = canonical.reencode(data)
    assert pretty == canonical.exact(value, indented=True)
    assert canonical.reencode(compact)[1:] == (compact, pretty)


@target("records", *POSTS)
def classic_message(data):
    classic.peek(data)
    feed_format = format_of(ANN.id)
    feed_format.is_signed(data)
    for record in feed_format.check(ANN.id, [data]).records:
        classic.decode_message(record.body, 0).to_json()


@target("records", *map(json.dumps, CONTENTS))
def signed_content(data):
    """An author can sign anything, so a signature shields no reader of contents."""
    made = classic.create(ANN, None, 1, canonical.loads(data), 1)
    records = [classic.check_one(made.body)]
    indexes.read(records, indexes.Indexed())
    indexes.read(records)


@target("records", *BLOCKS)
def log_block(data):
    logs.LOGS.check(SENSOR, [BLOCKS[0], data])
    logs.LOGS.is_signed(data)
    for entry in registry.decode(SENSOR, data, 0):
        entry.to_json()


@target("records", *map(msgpack.packb, VALUES), b"".join(map(msgpack.packb, VALUES)))
def log_values(data):
    for value in map(values.unpack, values.split(data, 4)):
        json.dumps(values.to_json(value), allow_nan=False)


@target("records", *(json.dumps(values.to_json(value)) for value in VALUES), '{"$float":"nan"}')
def log_value_as_json(data):
    form = canonical.loads_unrounded(data)
    each(form, messages.Entry.from_json, lambda form: values.pack(values.from_json(form)))


@target("records", posts(1, text="other")[0].body, blocks(["other"])[0])
def fork_proof(data):
    each(
        data.split(b"\n\n"),
        lambda theirs: forks.prove(ANN.id, POSTS[:1], theirs),
        lambda theirs: forks.prove(SENSOR, BLOCKS[:1], theirs),
    )


@target("records", box.seal({"type": "post"}, [ANN.id, BOB.id]))
def private_message(data):
    box.unseal(ANN, text(data))
    box.unseal(ANN, ids.to_base64(data) + ".box")


@target(
    "files",
    b"".join(LINES),
    json.dumps([json.loads(line) for line in LINES], indent=1),
    LINES[0].decode().replace("\n", "\r\n").encode("utf-16"),
    gzip.compress(LINES[0], mtime=0),
)
def archive_file(data):
    each(data, lambda data: list(ndjson.read_archive(io.BytesIO(data))), ndjson.parse_line)


@target("files", flume([LINES[0].strip(), bytes(9)]), struct.pack("<H", len(BIPF[0])) + BIPF[0])
def ssb_log(data):
    however_split(lambda chunks: list(ndjson.read_archive(Trickle(chunks))), data)


@target("files", BIPF[0], bytes.fromhex("64060e000e010e0222feffffff"))
def bipf_value(data):
    bipf.decode(data)


@target(
    "files", f'[{JSON},\r\n"]"] 1 "x"\n{{\n "a": [\n  1\n ]\n}}\n', "\ufeff1\r2".encode("utf-16-be")
)
def json_stream(data):
    def read(chunks):
        return list(text_files.json_values(Trickle(chunks), unwrap_arrays=len(data) % 2 == 0))

    # How much is read before damaged UTF-16 or gzip is met depends on the pieces.
    each([data], read)
    however_split(read, b" " * 12 + data)


@target("files", f"# feeds\r\n{ANN.id}\r\n\r\n".encode("utf-16"), "\ufeffa\rb\n")
def list_file(data):
    text_files.read_text(io.BytesIO(data))


@target("logs", "HTTPS://Bücher.example:443/", "localhost:5173", "http://[0:0::1]:81", "tauri://a")
def http_origin(data):
    origin = parse_origin(text(data))
    assert origin.isascii() and parse_origin(origin) == origin


@target("logs", '{"read_only": true, "created": 1.5, "note": "a wall display"}')
def token_file(data):
    parse_token_file("0" * 64, data)


@target(
    "typed",
    "# secret\n"
    + json.dumps(
        {"private": ids.to_base64(ANN.seed + ANN.public_key), "id": ANN.id, "curve": "ed25519"}
    ),
    f'private_key = "{ids.to_base64(ANN.seed + ANN.public_key)}.ed25519"',
    "abandon " * 23 + "art",
)
def secret_file(data):
    identity.read_secret(io.BytesIO(data))


@target(
    "typed",
    f' "{ANN.id}" ',
    f"ssb:feed/classic/{ANN.id[1:45]}",
    ids.message_id(bytes(32)),
    f"ssb:message/classic/{'A' * 43}%3D",
    SENSOR,
)
def pasted_id(data):
    checks = ids.is_feed_id, ids.is_feed_key, ids.message_hash
    each(text(data), *checks, ids.parse_feed_id, ids.parse_message_id, parse_key_name)
    ids.log_key(ANN.id, text(data))


@cache
def store_with_a_name():
    db = sqlite3.connect(":memory:", isolation_level=None)
    schema.migrate(db, 0)
    db.execute("INSERT INTO feeds (id, key) VALUES (1, ?)", (ANN.id,))
    db.execute("INSERT INTO names VALUES (1, 'Ann')")
    return db


@target("typed", "Ann/sensor", f"Ann ({ANN.id[:9]})", f"'{ANN.id[:9]}…/sensor'", SENSOR)
def name_or_short_id(data):
    lookup.matches(store_with_a_name(), text(data))
    Search.parse(text(data)).matches(SENSOR, "Ann")


@target(
    "typed",
    '{"caps": {"shs": null}, /* a */ "connections": {"incoming": {"net": [{"scope": "public"}]}}}',
    f"host = ::1\n[conn.firewall]\nrejectUnknown\n[caps] ; a\nshs = {ids.to_base64(bytes(32))}",
)
def ssb_config_file(data):
    folder = Path(_FOLDER.name)
    (folder / "config").write_bytes(data)
    ssb_config.read_access_settings(folder)


FILES = [
    attachments.AttachedFile("a.jpg", 9, bytes(32), bytes(32), [bytes(32), b"x" * 32]),
    attachments.AttachedFile("../b", 0, bytes(32), None, [bytes(32)]),
]


@target("logs", b"\x01\xc0" + attachments.encode(FILES), b"\x00" + attachments.encode(FILES[1:]))
def attachment_table(data):
    """The first byte is the count of entries."""
    files = attachments.decode(data[1:], sum(data[:1]))
    assert attachments.decode(attachments.encode(files), 0) == files
    for file in files:
        assert Path("folder", file.name).parent == Path("folder") and file.name != ".."
        assert parse_attachment_id(file.id) in (None, (file.pieces[0], file.id))
        attachments.decrypt(file.key, 0, data[: file.size])
    parse_attachment_id(text(data))


@target("typed", "0123456789abcdef-5-1")
def cursor(data):
    cursors.parse(text(data), cursors.Position("0123456789abcdef", 10, 0, 0))


@target(
    "typed",
    f'listen = "[::1]:8008"\nhops = 2\nallow = ["{ANN.id}"]\ndisk_budget = "1.5 GB"\n',
    '[limits]\nmax_packet_bytes = "1 MiB"\nidle_seconds = 1e3\n[replication]\ntimeout = 3\n',
    'router = "episub"\n[topics]\nrelay = ["a"]\n[topics.gossipsub]\nd = 6\n[topics.libp2p]\n',
    "[topics.scoring.topics.chat]\nweight = -1.5\n[topics.membership]\n[logging]\nlevel = 'info'\n",
)
def config_file(data):
    topic_settings(load_config(_file(data), {}))
