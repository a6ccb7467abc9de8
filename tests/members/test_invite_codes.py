"""The code of an invite to a private network, as people paste it."""

import textwrap

import pytest

from ebt_node import InvalidInputError
from ebt_node.netproto.ssb.address import Address
from ebt_node.node.invites import codes
from tests.support.signed import ANN, BOB

INVITER = Address("hq.example.org", 8008, ANN.public_key)
SEED, CAPS = bytes(range(32)), bytes(range(32, 64))
TERMS = codes.Terms(CAPS, True, (BOB.id,), ("commands", "é x"))
CODE = codes.format_code([INVITER], SEED, TERMS)
LINES = textwrap.wrap(CODE, 60)


def refusal(text):
    with pytest.raises(InvalidInputError) as caught:
        codes.parse(text)
    return str(caught.value)


@pytest.mark.parametrize(
    "pasted",
    [
        CODE,
        f'"{CODE}"\r\n',
        f"“{CODE}”",
        f"Your code is `{CODE}`.",
        f"{CODE}\nThanks and regards",
        CODE.upper(),
        "\r\n".join(LINES),
        "\n".join(f"> {line}" for line in LINES),
        " \\\n".join(LINES),
        "-\n".join(LINES),
        "\u200b".join(LINES),
    ],
)
def test_it_survives_pasting(pasted):
    assert codes.parse(pasted) == codes.Code((INVITER,), SEED, TERMS)


def test_one_that_is_cut_short_anywhere_says_so():
    assert {refusal(CODE[:end]) for end in range(10, len(CODE))} == {
        "the invite is cut short; copy all of it"
    }
    assert "only part of one" in refusal(CODE[5:])


def test_a_changed_character_is_noticed_and_not_quoted():
    causes = {
        refusal(CODE[:at] + wrong + CODE[at + 1 :])
        for at in range(16, len(CODE) - 1)
        for wrong in ("0", "b" if CODE[at] == "a" else "a")
    }
    assert causes == {
        "the invite has been altered on its way; copy it again, exactly as it was printed"
    }


async def test_one_that_is_mistaken_for_an_id_or_an_address_is_not_quoted(nodes):
    node = await nodes.start()
    for call in (node.follow, node.get, node.sync, node.connect):
        for code in (CODE, CODE.classic):
            with pytest.raises(InvalidInputError, match="that is an invite") as caught:
                await call(code)
            assert code[-12:] not in str(caught.value)


def test_a_later_kind_asks_for_an_upgrade():
    assert "upgrade" in refusal(CODE.replace("invite1", "invite2"))


def test_a_code_is_classic_unless_there_is_more_to_tell():
    plain = codes.format_code([INVITER], SEED, codes.Terms(relays=()))
    assert plain == plain.classic == CODE.classic
    assert codes.parse(plain) == codes.Code((INVITER,), SEED, None)
