"""A slip in a log's name, a reader or a setting is pointed out, and gives nothing away."""

import pytest

from ebt_node import InvalidInputError, Node
from ebt_node.storage.keys.identity import Identity
from ebt_node.web.operation import Call
from ebt_node.web.operations import pub, retention, sharing

READER, STRANGER = (Identity.from_seed(bytes([n]) * 32).id for n in (1, 2))


async def test_text_is_no_answer_to_a_choice_that_cannot_be_undone(nodes):
    ann = await nodes.start()
    with pytest.raises(InvalidInputError, match="public must be true or false, not 'false'"):
        await ann.append("sensor", 1, public="false")
    await ann.append("sensor", 1)
    for choice in ("everywhere", "force"):
        with pytest.raises(InvalidInputError, match=f"{choice} must be true or false"):
            await ann.trim("sensor", before=2, **{choice: "no"})
    with pytest.raises(InvalidInputError, match="force must be true or false"):
        await ann.publish({"type": "post"}, force="false")
    assert [(log.private, log.first) for log in await ann.logs()] == [(True, 1)]


@pytest.mark.parametrize("setting", ["allow", "members_of", "readers"])
async def test_a_wrong_id_is_refused_by_the_name_of_its_setting(setting):
    with pytest.raises(InvalidInputError, match=f"in the setting {setting}, 'bob' is not a feed"):
        async with Node(None, **{setting: "bob"}):
            pass


async def test_me_may_be_pasted_as_an_id_may(nodes):
    hq = await nodes.start(members_of=" me\r")
    assert (await hq.status()).members_of == hq.id


async def test_the_operations_point_out_what_may_be_a_slip(nodes):
    said = []
    call = Call(await nodes.start(), notice=said.append)
    await sharing.share.function(call, "sensor", [READER])
    assert said == []

    await sharing.share.function(call, READER, [STRANGER])
    await retention.retain.function(call, "sensor-*", entries=5)
    await pub.create_invite.function(call, share=["*"])
    assert sum("is taken as one log's exact name" in remark for remark in said) == 3

    await sharing.unshare.function(call, "sensor", [READER, STRANGER])
    assert f"was not shared with {STRANGER};" in said[-1]
