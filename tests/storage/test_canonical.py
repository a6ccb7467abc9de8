import json
import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding import canonical
from tests.support.signed import in_node

TEXT = st.text(st.characters() | st.sampled_from('\ud83c\udf31"\\\f\x7f\u2028'), max_size=5)
KEYS = TEXT | st.sampled_from(["0", "7", "10", "01", "-1", "4294967294", "4294967295", "١", "1\n"])
NUMBERS = (
    st.integers(-(2**70), 2**70)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.floats(-1e16, 1e16)
    | st.floats(-1e-3, 1e-3)
)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[1.0,-0,-0.0,1E3,1e-400,1e999]", "[1,0,0,1000,0,null]"),
        ("[1e21,1e20,1e-7,1.5e-6,1e-5]", "[1e+21,100000000000000000000,1e-7,0.0000015,0.00001]"),
        ("[9007199254740993,123456789012345678901]", "[9007199254740992,123456789012345680000]"),
        ('{"b":1,"10":2,"2":3,"b":4}', '{"2":3,"10":2,"b":4}'),
        ('{"a":1,"b":2,"a":3}', '{"a":3,"b":2}'),
        ('{"4294967295":1,"4294967294":2}', '{"4294967294":2,"4294967295":1}'),
        (r'["\/\u000C\u001F","\uD800","\uD83C\uDF31"]', r'["/\f\u001f","\ud800","🌱"]'),
        ("9" * 5000, "null"),
    ],
    ids=lambda text: text[:20],
)
def test_json_is_rewritten_as_javascript_does(text, expected):
    assert canonical.compact(canonical.loads(text)) == expected.encode()
    assert canonical.reencode(text.encode())[1] == expected.encode()


def test_the_pretty_layout():
    expected = b'{\n  "a": [\n    1,\n    {}\n  ],\n  "b": []\n}'
    assert canonical.pretty({"a": [1, {}], "b": []}) == expected


@settings(max_examples=300)
@given(VALUES)
def test_the_fast_and_exact_encoders_agree(value):
    expected = canonical.exact(value, indented=False), canonical.exact(value, indented=True)
    assert (canonical.compact(value), canonical.pretty(value)) == expected
    assert canonical.reencode(json.dumps(value).encode())[1:] == expected
    assert canonical.indent(expected[0]) == expected[1]


@pytest.mark.interop
def test_the_encoders_agree_with_node():
    texts = []
    settings(max_examples=500)(given(VALUES)(lambda value: texts.append(json.dumps(value))))()
    rng = random.Random(1)
    for _ in range(5000):
        any_double = struct.unpack("d", rng.randbytes(8))[0]
        texts.append(repr(any_double).replace("nan", "0"))
        texts.append(repr(rng.uniform(-1, 1) * 10 ** rng.randint(-8, 23)))
        texts.append(f"{rng.getrandbits(rng.randint(1, 120))}.{rng.getrandbits(70)}")
        texts.append(str(rng.getrandbits(rng.randint(50, 80))))
    texts.append(json.dumps("".join(map(chr, range(0xD800)))))
    results = in_node("text => [0, 2].map(n => JSON.stringify(JSON.parse(text), null, n))", texts)
    for text, (compact, pretty) in zip(texts, results, strict=True):
        value, *encoded = canonical.reencode(text.encode())
        assert encoded == [compact.encode(), pretty.encode()], text
        assert canonical.exact(value, indented=True) == pretty.encode(), text


@pytest.mark.parametrize(
    "text", [b"", b"NaN", b"[1,]", b'"\xff"', b"\xef\xbb\xbf1", b'"\n"', b"01"]
)
def test_what_javascript_refuses_is_refused(text):
    with pytest.raises(InvalidInputError, match="not JSON"):
        canonical.loads(text)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 10**400, b"", {1: 2}, {"a": {1}}])
def test_what_json_cannot_hold_is_refused(value):
    with pytest.raises(InvalidInputError, match="JSON"):
        canonical.compact(value)


@pytest.mark.parametrize("leaf", ["1", "1e+21", r'"\ud800"'])
def test_nesting_is_limited(leaf):
    def nested(depth):
        return "[" * depth + leaf + "]" * depth

    deepest = canonical.loads(nested(canonical.MAX_NESTING))
    assert canonical.compact(deepest).decode() == nested(canonical.MAX_NESTING)
    with pytest.raises(InvalidInputError, match="nested"):
        canonical.compact([deepest])
    for depth in (canonical.MAX_NESTING + 1, 100_000):
        with pytest.raises(InvalidInputError, match="nested"):
            canonical.loads(nested(depth))
