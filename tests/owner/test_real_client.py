"""Real ssb-client and the real `ssb-server` command, against ssb-server and against `serve`."""

import asyncio
import io
import json
import os
import shutil
import subprocess

import pytest

from ebt_node import Message, Node
from ebt_node.netproto.ssb.address import parse_address
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, post
from tests.support.npm import peer_folder
from tests.support.pub import id_of
from tests.support.ssb_peer import Child

pytestmark = pytest.mark.interop


class User:
    """Someone whose home folder has an `.ssb`."""

    def __init__(self, folder, secret):
        self.ssb = folder / ".ssb"
        self.ssb.mkdir(parents=True)
        shutil.copy(secret, self.ssb)
        self._node = "env", "-i", f"HOME={folder}", f"PATH={os.environ['PATH']}", "node"

    def command(self, script, *arguments):
        return *self._node, "--no-deprecation", peer_folder("ssb-legacy") / script, *arguments

    def point_at(self, port):
        (self.ssb / "config").write_text(json.dumps({"host": "127.0.0.1", "port": port}))

    async def run(self, script, *arguments):
        command = self.command(script, *arguments)
        return await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=60)

    async def script(self, *feeds):
        printed = await self.run("owner-script.js", *feeds)
        return dict(map(json.loads, printed.split("\n")[:-1]))

    async def ssb_server(self, *arguments):
        return await self.run("node_modules/ssb-server/bin.js", *arguments)


async def fill(node, nodes):
    """Gives the node two feeds and a named log. Returns four ids, and the messages held."""
    ann, bob = await nodes.several(2, listen=None)
    cat, dan = Identity.generate().id, Identity.generate().id
    await ann.publish_many([post(1), post("é😀 \u2028"), {"type": "post", "n": [1e21, 0.1, -0.0]}])
    await ann.publish_private(post("for the owner"), node.id)
    await ann.publish_private(post("for bob"), bob.id)
    await ann.publish({"type": "vote", "quoted": {"type": "post"}, "text": "a .box"})
    await ann.publish({"type": 'zażółć "q"'})
    await ann.follow(bob.id)
    await ann.block(cat)
    await bob.append("sensor", 1, 2, public=True)
    await bob.follow(dan)
    await bob.publish_many(map(post, range(4)))
    for author in (ann, bob):
        await author.export_archive(archive := io.BytesIO())
        await node.import_archive(io.BytesIO(archive.getvalue()))
    held = [change.message for change in await collect(node.changes())]
    return (ann.id, bob.id, cat, dan), [one for one in held if isinstance(one, Message)]


async def test_a_script_and_the_command_line_go_on_as_they_did(homes, nodes, tmp_path):
    home = homes("pub")
    async with Node(home.path) as node:
        feeds, messages = await fill(node, nodes)
    user = User(tmp_path / "user", home.path / "secret")
    me, (ann, bob, cat, dan) = node.id, feeds

    async with Child(*user.command("ssb-server-peer.js")) as reference:
        await reference.call("add", messages=[message.value for message in messages])
        user.point_at(reference.port)
        expected = await user.script(*feeds)
    served = home.serve("--allow", ann)
    user.point_at(parse_address(served.address).port)
    answers = await user.script(*feeds)

    assert list(answers) == list(expected)
    for label, answer in answers.items():
        assert json.dumps(answer) == json.dumps(expected[label]), label  # With the keys' order.
    assert [one["key"] for one in answers["paged"]] == [message.id for message in messages]
    assert answers["get private"]["content"]["text"] == "for the owner"
    assert len(answers["messagesByType {}"]) == 8
    assert [one["value"]["sequence"] for one in answers["history"]] == [2, 3, 4]
    assert [one.get("key", one) for one in answers["live type"]] == [
        {"sync": True},
        *["own 1", "own 2", "own 3"],
    ]
    assert answers["hops max 3"] == {me: 0, ann: 1, bob: 2, cat: -2, dan: 3}
    assert answers["invite options"] == f"pub.example:PORT:{me}~SEED"
    assert [label for label, answer in answers.items() if answer == "refused"] == [
        "get unknown",
        "publish no type",
        "publish too long",
        "publish bad recps",
        "blobs.want bad",
    ]

    # The command reads the manifest that ssb-server has left behind.
    (picture := tmp_path / "picture").write_bytes(data := os.urandom(300_000))
    published, added = await asyncio.gather(
        user.ssb_server("publish", "--type", "post", "--text", "hi"),
        user.ssb_server("blobs.add", picture),
    )
    assert json.loads(published)["value"]["content"] == post("hi")
    assert added.strip() == id_of(data)
    async with Node.attach(home.path) as node:
        assert await node.get_blob(id_of(data)) == data
        assert (await node.get(json.loads(published)["key"])).sequence == 5
        invites = [(one.uses, one.note, one.expires) for one in await node.invites()]
        assert invites == [(2, None, None), (3, "hi", None)]
        assert await node.peers() == []
    assert "WARNING" not in served.log.upper() and "connected" not in served.log
