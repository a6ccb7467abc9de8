"""A backup is the whole node but its secret, and what it restores is as closed as that node was."""

import asyncio
import itertools
import shutil
import tomllib
import urllib.request

import pytest

from ebt_node import InvalidInputError, NetworkError, Node, NotFoundError
from tests.support.disks import dying_at

slow = pytest.mark.slow
POST = {"type": "post", "text": "hello"}
CAPS, OTHER_CAPS = "A" * 43 + "=", "B" * 42 + "A="
ANYWHERE = "127.0.0.1:0"
PICTURE = b"a picture " * 5000


@pytest.fixture
async def member(tmp_path):
    async with Node(tmp_path / "member", caps=CAPS) as node:
        yield node


def configure(home, text):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(text)


def settings_in(home):
    return tomllib.loads((home / "config.toml").read_text())


async def backed_up(tmp_path, **options):
    """Ann's blob. Her node has stopped, and `backup` was then made with none of the options."""
    async with Node(tmp_path / "ann", listen=ANYWHERE, **options) as ann:
        blob = await ann.add_blob(PICTURE)
        await ann.publish(POST | {"picture": blob})
    async with Node(tmp_path / "ann", readonly=True) as ann:
        await ann.backup(tmp_path / "backup")
    return blob


async def restore(tmp_path, name="new", **options):
    node = Node(tmp_path / name, secret=tmp_path / "ann" / "secret")
    return await node.restore(tmp_path / "backup", **options)


async def test_blobs_and_settings_come_back(tmp_path):
    configure(tmp_path / "ann", text := "# Ann's own words\nhops = 3\n")
    blob = await backed_up(tmp_path)
    restored = await restore(tmp_path)
    assert (restored.blobs, restored.notes) == (1, [])
    assert (tmp_path / "new" / "config.toml").read_text() == text
    async with Node(tmp_path / "new") as new:
        assert await new.get_blob(blob, timeout=0) == PICTURE
    assert PICTURE[:100] not in (tmp_path / "new" / "store.sqlite").read_bytes()


async def test_a_node_in_memory_is_backed_up_whole(tmp_path):
    async with Node(None, caps=CAPS) as ann:
        await ann.add_blob(PICTURE)
        await ann.backup(tmp_path / "backup")
    assert (await Node(tmp_path / "new").restore(tmp_path / "backup")).blobs == 1
    assert settings_in(tmp_path / "new") == {"caps": CAPS}


@slow
def test_a_running_node_is_backed_up_whole_by_command_and_by_http(homes, member, tmp_path):
    ann = homes("ann")
    served = ann.serve("--caps", CAPS, "--allow", member.id)
    ann.run("blob", "add", "-", input=PICTURE)
    ann.run("backup", tmp_path / "by-command")
    headers = {"Authorization": f"Bearer {served.token}"}
    request = urllib.request.Request(f"{served.http.rstrip('/')}/api/backup", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        (tmp_path / "by-http").write_bytes(response.read())
    for name in ("by-command", "by-http"):
        new = homes(f"{name}-home")
        assert new.one("restore", tmp_path / name)["blobs"] == 1
        assert settings_in(new.path) == {"caps": CAPS, "allow": [member.id]}


@pytest.mark.parametrize("way", ["config", "argument", "environment"])
async def test_a_restored_node_is_as_closed_as_it_was(tmp_path, member, monkeypatch, way):
    with monkeypatch.context() as patch:
        if way == "config":
            configure(tmp_path / "ann", f'caps = "{CAPS}"\nallow = ["{member.id}"]\n')
        options = {"caps": CAPS, "allow": member.id}
        for name, value in options.items() if way == "environment" else ():
            patch.setenv(f"EBT_NODE_{name.upper()}", value)
        async with Node(tmp_path / "ann", listen=ANYWHERE, **options if way == "argument" else {}):
            pass
    async with Node(tmp_path / "ann") as ann:
        await ann.publish(POST)
        await ann.backup(tmp_path / "backup")
    await restore(tmp_path)
    async with Node(tmp_path / "new", listen=ANYWHERE) as new:
        for caps in (None, CAPS):
            async with Node(None, caps=caps) as stranger:
                with pytest.raises(NetworkError):
                    await stranger.connect(new.address)
        assert (await member.connect(new.address)).id == ann.id


async def test_a_homes_own_config_is_kept_and_narrowed(tmp_path, member):
    async with Node(None) as ours, Node(None) as theirs:
        configure(tmp_path / "ann", "hops = 3\n")
        await backed_up(tmp_path, caps=CAPS, allow=[member.id, theirs.id])
        configure(tmp_path / "new", text := f'# Mine\nallow = ["{member.id}", "{ours.id}"]\n')
    await restore(tmp_path)
    assert settings_in(tmp_path / "new") == {"caps": CAPS, "allow": [member.id]}
    kept = {path.read_text() for path in (tmp_path / "new").glob("re*.toml")}
    assert kept == {text, "hops = 3\n"}


async def test_a_backup_is_not_restored_onto_another_private_network(tmp_path):
    await backed_up(tmp_path, caps=CAPS)
    configure(tmp_path / "new", f'caps = "{OTHER_CAPS}"\n')
    with pytest.raises(InvalidInputError, match="private network"):
        await restore(tmp_path)
    assert not (tmp_path / "new" / "store.sqlite").exists()


async def test_a_restore_in_place_keeps_what_was_closed_and_dialled_since(tmp_path):
    async with Node(None, listen=ANYWHERE) as bob, Node(None, listen=ANYWHERE) as cat:
        async with Node(tmp_path / "ann", listen=ANYWHERE) as ann, Node(None) as guest:
            revoked, spent = await ann.create_invite(), await ann.create_invite()
            await ann.connect(bob.address)
            await ann.backup(tmp_path / "backup")
            await ann.revoke_invite(revoked)
            await guest.use_invite(spent)
            await ann.disconnect(bob.id)
            await ann.connect(cat.address)
            invites = await ann.invites()
        async with Node(tmp_path / "ann", listen=ANYWHERE, allow=[cat.id], redial=False):
            pass
        await restore(tmp_path, "ann")
        async with Node(tmp_path / "ann") as ann:
            assert await ann.invites() == invites
            assert [peer.id for peer in await ann.peers()] == [cat.id]
    assert settings_in(tmp_path / "ann") == {"allow": [cat.id]}


async def test_a_member_who_was_put_out_since_the_backup_stays_out(tmp_path):
    async with Node(None, redial=False) as guest:
        async with Node(tmp_path / "ann", listen=ANYWHERE, allow=[]) as ann:
            await guest.use_invite(await ann.create_invite())
            await ann.backup(tmp_path / "backup")
            await guest.disconnect(ann.id)
            await ann.unfollow(guest.id)
        await restore(tmp_path, "ann")
        async with Node(tmp_path / "ann", listen=ANYWHERE) as ann:
            with pytest.raises(NetworkError):
                await guest.connect(ann.address)


@pytest.mark.parametrize("harm", ["a flipped bit", "a lost end"])
async def test_a_damaged_blob_is_never_restored(tmp_path, harm):
    blob = await backed_up(tmp_path, caps=CAPS)
    data = (tmp_path / "backup").read_bytes()
    spoilt = data[:-9000] if harm == "a lost end" else data.replace(b"a picture", b"a pictura", 1)
    (tmp_path / "backup").write_bytes(spoilt)
    with pytest.raises(InvalidInputError, match="is damaged"):
        await restore(tmp_path)
    restored = await restore(tmp_path, repair=True)
    assert (restored.messages, restored.blobs) == (1, 0)
    assert settings_in(tmp_path / "new") == {"caps": CAPS}
    async with Node(tmp_path / "new") as new:
        with pytest.raises(NotFoundError):
            await new.get_blob(blob, timeout=0)


@slow
async def test_a_crash_at_any_point_of_a_restore_leaves_no_data_in_an_open_home(homes, tmp_path):
    await backed_up(tmp_path, caps=CAPS)
    new = homes("new")
    for sync in itertools.count(1, 2):
        shutil.rmtree(new.path, ignore_errors=True)
        new.prefix = dying_at(sync)
        status = await asyncio.to_thread(new.start("restore", tmp_path / "backup").wait)
        if (new.path / "store.sqlite").exists() or (new.path / "blobs").exists():
            assert settings_in(new.path) == {"caps": CAPS}
        assert (await restore(tmp_path)).blobs == 1
        assert not list(new.path.rglob(".*.part"))
        if status == 0:
            break
    assert sync > 1


@pytest.mark.parametrize("home", ["ann", "new"])
async def test_a_config_that_was_edited_later_wins_over_an_old_flag(tmp_path, home):
    stays, goes = (f"@{letter * 42}A=.ed25519" for letter in "AB")
    async with Node(tmp_path / "ann", listen=ANYWHERE, caps=CAPS, allow=[stays, goes]) as ann:
        await ann.publish(POST)
    configure(tmp_path / "ann", f'caps = "{OTHER_CAPS}"\nallow = ["{stays}"]\n')
    async with Node(tmp_path / "ann") as ann:
        await ann.backup(tmp_path / "backup")
    await Node(tmp_path / home, secret=tmp_path / "ann" / "secret").restore(tmp_path / "backup")
    assert settings_in(tmp_path / home) == {"caps": OTHER_CAPS, "allow": [stays]}
