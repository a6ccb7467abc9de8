"""Files as each release wrote them. Every key in them comes from a seed that stands here."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

from ebt_node.node.node import services_of
from ebt_node.storage.keys.identity import Identity, write_secret
from ebt_node.storage.network import peers

GENERATIONS = Path(__file__).resolve().parents[1] / "compatibility" / "generations"
RELEASES = sorted(file.parent.name for file in GENERATIONS.glob("*/expected.json"))
OWNER, FRIEND, FORKER, FOE, GUEST = (Identity.from_seed(bytes([n]) * 32) for n in range(1, 6))
BLOB = b"\x00a small blob\xff"


def pack(folder, names, file):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(file, "w:xz") as tar:
        for name in names:
            tar.add(folder / name, name, filter=anonymous)


def unpack(release, folder):
    """Put a release's files in `folder`, and return what that release saw in them."""
    with tarfile.open(GENERATIONS / release / "files.tar.xz") as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar.extractfile(member).read())
    write_secret(folder / "home" / "secret", OWNER)
    return json.loads((GENERATIONS / release / "expected.json").read_text("utf-8"))


async def records_of(node):
    """Every message and entry held, without the time of its arrival."""
    found = {}
    for key in sorted(await node.clock()):
        feed, log = key[: len(OWNER.id)], key[len(OWNER.id) + 1 :] or None
        found[key] = [
            [item.sequence, item.timestamp, item.to_json()["value"]]
            if log
            else [item.sequence, item.id, item.content]
            async for item in node.read(feed, log=log)
        ]
    return found


async def state_of(node):
    """What a store holds besides its records."""
    return {
        "names": await node.names(),
        "forks": [[fork.feed, fork.sequence, fork.exact] for fork in await node.forks()],
        "invites": [[i.id, i.uses, i.used, i.expires, i.note] for i in await node.invites()],
        "private": [private.content async for private in node.private_messages()],
        "pubs": [pub.address for pub in await node.pubs()],
        "wanted": dict(services_of(node).ebt.holdings.wanted),
        "blocks the foe": services_of(node).ebt.holdings.blocks(OWNER.id, FOE.id),
    }


async def logs_of(node):
    """Who reads each own log and has signed for it, and the files attached to it."""
    found = {}
    for info in await node.logs("me"):
        attached = [
            one async for entry in node.read("me", log=info.log) for one in entry.attachments
        ]
        files = [[one.name, (await node.get_blob(one.id)).hex()] for one in attached]
        rule = info.rule and asdict(info.rule)
        found[info.log] = [info.private, info.first, info.readers, info.receipts, rule, files]
    return found


async def peers_of(node):
    """Whom the node dials, and what it remembers that they hold."""
    store = services_of(node).opened.store
    return {
        peer.id: [peer.address, (await store.read(peers.saved_clock, peer.id)).clock]
        for peer in await node.peers()
    }
