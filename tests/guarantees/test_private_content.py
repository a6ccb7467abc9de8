"""Content that names its recipients is never signed in the clear."""

import json

import pytest

from ebt_node import InvalidInputError, PublishRefusedError
from tests.support.nodes import collect, post
from tests.support.signed import ANN, BOB


async def read_by(node, author):
    await node.request(author.id)
    await node.sync(author.address)
    return [one.content["text"] for one in await collect(node.private_messages())]


@pytest.mark.parametrize("form", [list, lambda ids: [{"link": id} for id in ids], min])
async def test_content_with_recps_is_encrypted_to_those(nodes, form):
    ann, bob, eve = await nodes.several(3)
    message = await ann.publish(post("secret") | {"recps": form([bob.id])})
    assert message.content.endswith(".box")
    assert ann.decrypt(message) == post("secret") | {"recps": [bob.id, ann.id]}
    assert (await read_by(bob, ann), await read_by(eve, ann)) == (["secret"], [])


@pytest.mark.parametrize(
    ("recps", "cause"),
    [
        ([], "names nobody"),
        ("", "not a feed id"),
        (["Bob"], "not a feed id"),
        ([ANN.id, None], "must list feed ids"),
        (True, "must list feed ids"),
        (["%" + "A" * 43 + "=.cloaked"], "groups are not supported"),
    ],
)
async def test_recps_that_cannot_be_honoured_sign_nothing(nodes, recps, cause):
    ann = await nodes.start()
    with pytest.raises(InvalidInputError, match=cause):
        await ann.publish_many([post(), post("secret") | {"recps": recps}])
    assert await ann.clock() == {}


async def test_null_recps_is_public_as_patchwork_writes_it(nodes):
    content = post() | {"recps": None}
    assert (await (await nodes.start()).publish(content)).content == content


async def test_to_and_recps_are_one_list(nodes):
    ann, bob, cat = await nodes.several(3)
    message = await ann.publish_private(post("both") | {"recps": [cat.id]}, bob.id)
    assert set(ann.decrypt(message)["recps"]) == {ann.id, bob.id, cat.id}
    assert await read_by(bob, ann) == await read_by(cat, ann) == ["both"]


async def test_a_private_publish_can_be_retried(nodes):
    ann, content = await nodes.start(), post("secret") | {"recps": [BOB.id]}
    first = await ann.publish(content, expect=1)
    assert await ann.publish(content, expect=1) == first
    for other in (post("secret"), content | {"recps": [ANN.id]}):
        with pytest.raises(PublishRefusedError):
            await ann.publish(other, expect=1)


@pytest.mark.slow
def test_no_command_signs_recps_in_the_clear(homes):
    ann, content = homes("ann"), json.dumps(post("secret") | {"recps": [BOB.id]})
    ann.run("publish", "--content", content)
    ann.run("publish", "--file", "-", input=content)
    ann.run("private", "send", "--to", ANN.id, "--content", content)
    assert "secret" not in ann.run("export").stdout
    readers = [set(one["content"]["recps"]) - {ann.id} for one in ann.json("private", "read")]
    assert readers == [{BOB.id}, {BOB.id}, {ANN.id, BOB.id}]
