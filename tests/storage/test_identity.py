import json
import os
import stat

import pytest

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity, read_secret, write_secret
from ebt_node.storage.keys.signatures import verifies
from tests.support.signed import ANN, BOB, in_node

PRIVATE = ids.to_base64(ANN.seed + ANN.public_key) + ".ed25519"
FIELDS = {"curve": "ed25519", "public": ANN.id[1:], "private": PRIVATE, "id": ANN.id}
SECRET = f"# keep it safe\n{json.dumps(FIELDS, indent=2)}\n#\n# {ANN.id}"


def test_a_signature_verifies_only_for_its_key_and_data():
    assert verifies(ANN.public_key, ANN.sign(b"a"), b"a")
    assert not verifies(ANN.public_key, ANN.sign(b"a"), b"b")
    assert not verifies(BOB.public_key, ANN.sign(b"a"), b"a")


def test_an_identity_shows_only_its_id():
    assert repr(ANN) == f"Identity(id={ANN.id!r})"
    assert Identity.generate() != Identity.generate()


def test_a_secret_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "secret"
    write_secret(path, ANN)
    with pytest.raises(StorageError, match="already holds"):
        write_secret(path, BOB)
    assert read_secret(path).seed == ANN.seed
    assert stat.S_IMODE(path.stat().st_mode) == 0o400
    assert os.listdir(tmp_path) == ["secret"]


def test_a_secret_is_synced_before_it_is_named_and_its_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "secret", []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((stat.S_ISDIR(os.fstat(fd).st_mode), path.exists()))
    )
    write_secret(path, ANN)
    assert synced == [(False, False), (True, True)]


def test_a_secret_that_cannot_be_written_names_the_cause(tmp_path):
    with pytest.raises(StorageError, match="No such file"):
        write_secret(tmp_path / "missing" / "secret", ANN)


@pytest.mark.parametrize(
    "saved",
    [
        SECRET.encode(),
        SECRET.replace("\n", "\r\n").encode("utf-8-sig"),
        SECRET.replace("\n", "\r").encode("utf-16"),
        SECRET.replace(" ", "\u00a0").encode(),
        json.dumps(FIELDS | {"id": ANN.id[1:]}).encode(),
    ],
)
def test_a_secret_reads_however_it_was_saved(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    assert read_secret(tmp_path / "secret").seed == ANN.seed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(FIELDS | {"private": ids.to_base64(ANN.seed + BOB.public_key)}), "halves"),
        (json.dumps(FIELDS | {"id": BOB.id}), '"id" does not belong'),
        (json.dumps(FIELDS | {"private": PRIVATE[:50]}), "64 bytes"),
        (json.dumps(FIELDS | {"curve": "k256"}), "curve"),
        (json.dumps(FIELDS)[:-30], "not JSON"),
        ("[]", 'no "private"'),
    ],
)
def test_a_damaged_secret_is_refused_without_being_quoted(tmp_path, text, cause):
    (tmp_path / "secret").write_text(text)
    with pytest.raises(InvalidInputError, match=cause) as refusal:
        read_secret(tmp_path / "secret")
    assert PRIVATE[:12] not in str(refusal.value)


@pytest.mark.interop
def test_secrets_cross_with_ssb_keys(tmp_path):
    write_secret(tmp_path / "ours", ANN)
    ours, theirs = in_node(
        "path => require('ssb-keys').loadOrCreateSync(path)",
        [str(tmp_path / "ours"), str(tmp_path / "theirs")],
    )
    assert ours == FIELDS
    assert read_secret(tmp_path / "theirs").id == theirs["id"]
