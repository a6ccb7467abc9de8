"""Private messages, sent and read."""

import pytest

from ebt_node import InvalidInputError
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, post


async def test_only_the_recipients_and_the_sender_can_read_one(nodes):
    ann, bob, relay = await nodes.several(3)
    await ann.publish(post("not one, though it ends in .box"))
    sent = [await ann.publish_private(post(n), [bob.id, bob.id, "me"]) for n in range(2)]
    assert bob.id not in str(sent[0].value)
    for reader, holder in ((relay, ann), (bob, relay)):
        await reader.request(ann.id)
        await reader.sync(holder.address)

    expected = [post(n) | {"recps": [bob.id, ann.id]} for n in range(2)]
    first, second = await collect(bob.private_messages())
    assert [first.content, second.content] == list(map(ann.decrypt, sent)) == expected
    assert await collect(bob.private_messages(first.cursor)) == [second]
    assert await collect(relay.private_messages()) == []
    assert relay.decrypt(sent[0]) is None

    await bob.connect(ann.address)
    await ann.publish_private(post("live"), bob.id)
    assert (await anext(bob.private_messages(second.cursor, live=True))).content["text"] == "live"


async def test_what_cannot_be_sent_is_refused_and_nothing_is_signed(nodes):
    ann, others = await nodes.start(), [Identity.generate().id for _ in range(7)]
    cases = [
        (post(), others, "at most 6 recipients"),
        (post(), [], "needs a recipient"),
        (post(), None, "must be a feed id"),
        (post(), "@bob", "not a feed id"),
        ("text", "me", "with a .type."),
        (post("x" * 7000), "me", "8192"),
    ]
    for content, to, cause in cases:
        with pytest.raises(InvalidInputError, match=cause):
            await ann.publish_private(content, to)
    assert (await ann.publish_private(post(), others[:6])).sequence == 1
