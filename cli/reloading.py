"""What `serve` does on SIGHUP."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from ebt_node.config.loading import load_config
from ebt_node.config.settings import Config
from ebt_node.errors import EbtError, InvalidInputError
from ebt_node.node.node import Node, reload, services_of
from ebt_node.node.runtime import log

_RELOADED = ("allow", "members_of", "connect")
# An owner may drop the lists of peers in the same edit that closes the node by one of these.
_CLOSING = ("caps", "listen", "ws", "libp2p")


class Reloader:
    """Reads config.toml again, under the flags that `serve` was started with."""

    def __init__(self, path: Path, flags: Mapping[str, object]) -> None:
        self._path = path
        self._flags = flags
        self._had_file = os.path.lexists(path)
        self.started_with = load_config(path, flags)

    async def reload(self, node: Node) -> None:
        present = services_of(node).present_config()  # An invite may have changed it.
        self.started_with = replace(
            self.started_with, caps=present.caps, hops=present.hops, pub=present.pub
        )
        try:
            settings = self._read(present)
            await reload(node, settings)
        except EbtError as error:
            log.error("the settings were not reloaded: %s", error)
            return
        if changed := self._needing_restart(settings):
            log.warning("a restart is needed for the change to %s", ", ".join(changed))
        allow = str(len(settings.allow or ())) if settings.refuses_strangers else "everyone"
        if settings.members_of is not None:
            allow += f", and the members of {settings.members_of}"
        log.info("reloaded the settings (allow: %s; connect: %d)", allow, len(settings.connect))

    def _read(self, present: Config) -> Config:
        has_file = os.path.lexists(self._path)
        if self._had_file and not has_file:
            raise InvalidInputError(f"{self._path} is gone; put it back, or restart")
        self._had_file = has_file
        settings = load_config(self._path, self._flags)
        pending = [name for name in self._needing_restart(settings) if name in _CLOSING]
        if pending and present.refuses_strangers and not settings.refuses_strangers:
            gone = "members_of" if present.allow is None else "allow"
            raise InvalidInputError(f"{gone} is gone and {pending[0]} has changed; restart")
        return settings

    def _needing_restart(self, settings: Config) -> list[str]:
        names = (field.name for field in fields(settings) if field.name not in _RELOADED)
        return [n for n in names if getattr(settings, n) != getattr(self.started_with, n)]
