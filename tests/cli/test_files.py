"""Files and pipes as people really make them."""

import json

import pytest

from ebt_node import InvalidInputError
from ebt_node.cli.commands.publishing import BATCH_CONTENTS
from ebt_node.cli.inputs import listed_feeds
from ebt_node.storage.keys.identity import Identity
from tests.support.commands import PATIENCE_SECONDS
from tests.support.nodes import post

FEEDS = [Identity.from_seed(bytes([n]) * 32).id for n in range(2)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("{0}\n{1}\n", "utf-8"),
        ("\r\n {0} \r\n\r\n# friends\r\n{1}  # Bob", "utf-8-sig"),
        ("“{0}”\r{1}\r", "utf-16"),
        ('[\n  "{0}",\n  "{1}"\n]', "utf-8"),
        ("{0},\n{1};\n", "utf-8"),
    ],
)
def test_a_list_of_feeds_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "feeds").write_bytes(text.format(*FEEDS).encode(encoding))
    assert listed_feeds(str(tmp_path / "feeds")) == FEEDS


def test_a_bad_feed_is_named_by_its_line(tmp_path):
    (tmp_path / "feeds").write_text(f"{FEEDS[0]}\n\n{FEEDS[1][1:]}\n")
    with pytest.raises(InvalidInputError, match=r"line 3: .* does not start with @"):
        listed_feeds(str(tmp_path / "feeds"))


@pytest.mark.slow
def test_a_file_is_published_whole_or_not_at_all_and_a_retry_is_safe(homes, tmp_path):
    ann, file = homes("ann"), tmp_path / "posts"
    contents = [post(f"é {number}") for number in range(BATCH_CONTENTS + 1)]
    file.write_text("\n".join(map(json.dumps, [*contents, post("x" * 9000)])))
    refusal = ann.fails("publish", "--file", file)
    assert f"posts, line {len(contents) + 1}:" in refusal and "nothing was signed" in refusal
    assert not ann.path.exists()
    file.write_text(json.dumps(contents, indent=2), "utf-16", newline="\r\n")
    published = ann.json("publish", "--file", file, "--expect", 1)
    assert [message["value"]["content"] for message in published] == contents
    assert ann.json("publish", "--file", file, "--expect", 1) == published
    unread = ann.start("publish", "--file", file, "--json")
    unread.stdout.close()
    assert unread.wait(PATIENCE_SECONDS) == 1 and b"at least the first" in unread.stderr.read()


@pytest.mark.slow
def test_a_pipe_is_published_as_it_comes_and_keeps_nobody_waiting(homes):
    ann = homes("ann")
    piped = ann.start("publish", "--file", "-", "--json", bufsize=0)

    def write():
        piped.stdin.write(f"{json.dumps(post())}\n".encode())
        return json.loads(piped.stdout.readline())["value"]["sequence"]

    assert write() == 1
    ann.serve()
    assert write() == 2
    piped.stdin.write(b"[[]]\n")
    assert piped.wait(PATIENCE_SECONDS) == 1
    last = piped.stderr.read().decode().splitlines()[-1]
    assert "line 3:" in last and "first 2 values went in" in last
