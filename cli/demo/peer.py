"""One peer of the demo: a real `ebt-node serve` process, driven as an app would drive it."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from ebt_node.cli.app import App
from ebt_node.cli.output import Output
from ebt_node.client.blocking import BlockingNode
from ebt_node.errors import EbtError, PrivateLogError
from ebt_node.node.maintenance.status import PeerInfo
from ebt_node.storage.files.home import Home
from ebt_node.web.operations import signing_in

STOP_SECONDS = 10
TOPIC = "weather"


class Peer:
    """Starts and stops one `serve`. `node` is attached to it once it is ready."""

    def __init__(self, folder: Path, name: str, caps: str) -> None:
        self.name = name
        self.caps = caps
        self.id = self.address = ""
        self._home = Home.at(folder / name.lower())
        self._home.path.mkdir(mode=0o700)
        self._home.config.write_text(
            f'listen = "127.0.0.1:0"\nhttp = "127.0.0.1:0"\ncaps = "{caps}"\n'
            f'[topics]\nrelay = ["{TOPIC}"]\n'
        )
        self._log = self._home.path / "serve.log"
        self._attached = ExitStack()
        self.node = BlockingNode.attach(self._home.path)

    def start(self) -> None:
        """The user's own settings are left out, since they may name real peers."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("EBT_NODE_")}
        command = [sys.executable, "-P", "-m", "ebt_node.cli", "--home", str(self._home.path)]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--json"], stdout=subprocess.PIPE, stderr=log, env=environment
            )

    def wait_until_ready(self) -> None:
        first = self.process.stdout.readline() if self.process.stdout else b""
        if not first:
            cause = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise EbtError(f"the demo's peer {self.name} did not start: {cause}")
        self._attached.close()
        self._attached.enter_context(self.node)
        self.id, self.address = self.node.id, self.node.address

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def stop(self) -> None:
        self._attached.close()
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.kill()

    def post(self, *texts: str) -> int:
        """Returns the sequence of the last."""
        contents = [{"type": "post", "text": text} for text in texts]
        return self.node.publish_many(contents)[-1].sequence

    def head(self, author: "Peer", log: str | None = None) -> int:
        return self.node.clock().get(f"{author.id}/{log}" if log else author.id, 0)

    def last_text(self, author: "Peer") -> object:
        return next(self.node.read(author.id, reverse=True, limit=1)).content["text"]

    def last_entry(self, author: "Peer", log: str) -> object:
        """Its value, or the error of a peer that has no key to it."""
        try:
            return next(self.node.read(author.id, log=log, reverse=True, limit=1)).value
        except PrivateLogError as error:
            return error

    def message_ids(self, author: "Peer") -> list[str]:
        return [message.id for message in self.node.read(author.id)]

    def links(self) -> dict[str, PeerInfo]:
        return {peer.id: peer for peer in self.node.peers() if peer.connected}

    def sign_in_link(self) -> str:
        with closing(App(self._home, Output(as_json=True), {})) as app:
            return app.call(signing_in.sign_in_link).url
