import io
import json
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError
from ebt_node.storage.files.text_files import json_values, read_text
from tests.fuzz.target import Trickle


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_list_reads_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "list"
    path.write_bytes("# friends\r\n\r\n  ann \r\nzoë\rbob".encode(encoding))
    assert read_text(path) == "# friends\n\n  ann \nzoë\nbob"


def test_an_unreadable_file_names_the_cause(tmp_path):
    with pytest.raises(InvalidInputError, match="Is a directory"):
        read_text(tmp_path)
    with pytest.raises(InvalidInputError, match="line 2: not UTF-8"):
        read_text(io.BytesIO(b"ann\nzo\xeb\n"))


def test_the_size_of_a_text_file_is_limited():
    assert read_text(io.BytesIO(b"x" * 10), 10) == "x" * 10
    with pytest.raises(InvalidInputError, match="over the limit"):
        read_text(io.BytesIO(b"x" * 11), 10)


def test_values_keep_their_lines_and_their_numbers():
    text = b'2.0\n\n[1, 2]\n{\n  "b": 9007199254740993,\n  "1": null\n}\n"last"'
    expected = [(1, 2.0), (3, [1, 2]), (4, {"b": 2**53 + 1, "1": None}), (8, "last")]
    assert repr([tuple(item) for item in json_values(io.BytesIO(text))]) == repr(expected)


@given(
    st.lists(
        st.recursive(
            st.none() | st.integers() | st.text('[]{}",:\\\n', max_size=3),
            lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
            max_leaves=6,
        ),
        max_size=3,
    ),
    st.sampled_from([None, 0, 2]),
    st.sampled_from([(",", ":"), (",\n", ":\n"), ("\n,", " : ")]),
)
def test_valid_json_reads_in_any_layout(values, indent, separators):
    text = "\n".join(json.dumps(value, indent=indent, separators=separators) for value in values)
    assert [value for _, value in json_values(io.BytesIO(text.encode()))] == values


def test_an_array_can_stand_for_its_items():
    values = json_values(io.BytesIO(b'[{"a": 1},\n {"a": 2}]'), unwrap_arrays=True)
    assert list(values) == [(1, {"a": 1}), (2, {"a": 2})]


@pytest.mark.parametrize("line", [b"1,5", b"NaN", b"{'a': 1}", b",1", b"9" * 5000], ids=range(5))
def test_a_bad_value_names_its_line(line):
    values = json_values(io.BytesIO(b"1\n" + line + b"\n3\n"))
    assert next(values) == (1, 1)
    with pytest.raises(InvalidInputError, match="line 2: not JSON"):
        next(values)


@pytest.mark.timeout(10)
def test_values_come_from_standard_input_as_they_are_written(monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        values = json_values("-")
        for line, value in [(b"1\n", 1), (b"22\n", 22), (b'{"a":\n 1}\n', {"a": 1})]:
            writer.write(line)
            assert next(values)[1] == value


def test_values_read_the_same_wherever_a_pipe_pauses():
    data = b'"a",\r\n"b",\n'
    for at in range(1, len(data)):
        found = json_values(Trickle([data[:at], data[at:]]))
        assert list(found) == [(1, "a"), (2, "b")], at


def test_damaged_utf_16_is_named():
    with pytest.raises(InvalidInputError, match="the UTF-16-LE text is damaged"):
        read_text(io.BytesIO("ann\n".encode("utf-16")[:-1]))
