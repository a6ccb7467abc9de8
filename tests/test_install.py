"""The package as users install it, used from an app that has a `storage` and a `cli` of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
APP = """
import asyncio, cli, storage, ebt_node
from ebt_node import Node

async def main():
    async with Node("alice", listen="127.0.0.1:0") as alice, Node("bob") as bob:
        await alice.publish({"type": "post", "text": storage.WORD + cli.WORD})
        await bob.follow(alice.id)
        await bob.connect(alice.address)
        async for message in bob.read(alice.id, live=True):
            print(message.content["text"], ebt_node.__file__)
            break

asyncio.run(main())
"""

pytestmark = pytest.mark.slow


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.fixture
def checkout(tmp_path):
    """A copy in a repository of its own, so that the build leaves nothing in ours."""
    copy = tmp_path / "checkout"
    junk = shutil.ignore_patterns(".*", "build", "tests", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, copy, ignore=junk)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git URL"])
def test_an_installed_copy_is_whole_and_leaves_the_apps_modules_alone(checkout, tmp_path, way):
    site, app = tmp_path / "site", tmp_path / "app"
    alone = ["--no-deps", "--no-build-isolation"]
    requirement = f"git+{checkout.as_uri()}"
    if way == "wheel":
        pip("wheel", *alone, "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
    pip("install", *alone, "--no-compile", "--target", site, requirement)

    assert {path.name.split("-")[0] for path in site.iterdir()} == {"ebt_node", "bin"}
    for source in (path for path in (checkout / "ebt").rglob("*") if path.is_file()):
        assert (site / "ebt_node" / source.relative_to(checkout / "ebt")).exists()

    app.mkdir()
    (app / "storage.py").write_text("WORD = 'hel'")
    (app / "cli.py").write_text("WORD = 'lo'")
    (app / "main.py").write_text(APP)
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "main.py"], cwd=app, env=environment)
    assert output.decode() == f"hello {site / 'ebt_node' / '__init__.py'}\n"
