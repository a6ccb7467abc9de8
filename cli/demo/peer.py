"""One peer of the demo: a real `ebt-node serve` process, driven as the commands drive it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from ebt_node.cli.app import App
from ebt_node.cli.output import Output
from ebt_node.errors import EbtError
from ebt_node.storage.files.home import Home
from ebt_node.web.operations import network, publishing, reading

STOP_SECONDS = 10
TOPIC = "weather"


class Peer:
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
        self._app = App(self._home, Output(as_json=True), {})
        self.call = self._app.call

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
        ready = json.loads(first)
        self.id, self.address = ready["id"], ready["address"]

    def kill(self) -> None:
        with self.process:
            self.process.kill()

    def stop(self) -> None:
        self._app.close()
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.kill()

    def post(self, *texts: str) -> int:
        """Returns the sequence of the last."""
        contents = [{"type": "post", "text": text} for text in texts]
        return int(self.call(publishing.publish_many, contents=contents)[-1]["value"]["sequence"])

    def head(self, author: "Peer", log: str | None = None) -> int:
        return int(self.call(reading.clock).get(f"{author.id}/{log}" if log else author.id, 0))

    def last(self, author: "Peer", log: str | None = None) -> Any:
        return self.call(reading.read, feed=author.id, log=log, reverse=True, limit=1)[0]

    def message_ids(self, author: "Peer") -> list[str]:
        return [message["key"] for message in self.call(reading.read, feed=author.id)]

    def links(self) -> dict[str, Any]:
        return {peer["id"]: peer for peer in self.call(network.peers) if peer["connected"]}
