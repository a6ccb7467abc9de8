"""The docs' examples run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.support.commands import eventually
from tests.support.manual import FENCED, PAGES, ROOT, WITH_THE_COMMAND, blocks_around, run_in


def examples():
    """Each Python block that is followed by a block of its output."""
    for page in PAGES:
        blocks = FENCED.findall(page.read_text())
        for (kind, code), (next_kind, output) in pairwise(blocks):
            if (kind, next_kind) == ("python", "output"):
                yield pytest.param(code, output, id=page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.slow
@pytest.mark.parametrize(("code", "output"), list(examples()))
def test_an_example_prints_what_its_page_says(code, output, tmp_path):
    command, environment = [sys.executable, "-c", code], os.environ | WITH_THE_COMMAND
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCED.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.slow
def test_the_tutorial_works_as_written(homes, tmp_path):
    ann, (before, after) = homes("ann"), blocks_around("tutorial.md", "--home ann serve")
    run_in(tmp_path, before)
    output = run_in(tmp_path, after, ANN=ann.id, ADDRESS=ann.serve().address)
    assert "refused, as it should be" in output


@pytest.mark.slow
def test_the_fleet_guide_works_as_written(homes, tmp_path):
    serve = """--home relay serve --members-of "$(ebt-node --home hq whoami)" --logs '*'"""
    hq, (before, after) = homes("hq"), blocks_around("fleet.md", serve)
    run_in(tmp_path, before)
    relay = homes("relay").serve("--members-of", hq.id, "--logs", "*")
    # The pipeline's tests serve headquarters, and run the blocks on the lake.
    after = [code for code in after if "LAKE" not in code and "hq serve" not in code]
    output = run_in(tmp_path, after, HQ=hq.id, RELAY=relay.address)
    assert "the relay cannot read it" in output and "the relay refuses it" in output


@pytest.mark.slow
def test_the_page_on_rooms_works_as_written(homes, tmp_path):
    ann, (_, (join, sync)) = homes("ann"), blocks_around("rooms.md", "--home room serve --room")
    room = homes("room").start(
        "serve", "--room", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"
    )
    printed = next(line for line in map(bytes.decode, room.stdout) if "invite use" in line)
    run_in(tmp_path, [join], INVITE=printed.split("'")[1])
    ann.serve()
    (attended,) = eventually(lambda: ann.json("rooms"))
    output = run_in(tmp_path, [sync], ANN=ann.id, ANNS_ADDRESS=attended["tunnel"])
    assert attended["tunnel"] in output and "hello from behind a NAT" in output


def test_every_file_and_folder_that_the_architecture_names_is_there():
    text = (ROOT / "docs/internals/architecture.md").read_text()
    named = re.findall(r"`((?:ebt|storage|netproto|cli|tests)/[\w/.]*)`", text)
    assert len(named) > 30
    assert [path for path in named if not (ROOT / path).exists()] == []
