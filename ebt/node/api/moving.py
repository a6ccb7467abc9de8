"""Taking over from another SSB program."""

import asyncio
from collections.abc import Callable

from ebt_node.node.api.base import FilePath
from ebt_node.node.api.pub import Pub
from ebt_node.node.maintenance import migrate
from ebt_node.node.maintenance.migrate import MoveResult


class Moving(Pub):
    async def move_in(
        self,
        folder: FilePath,
        *,
        on_problem: Callable[[str], object] | None = None,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> MoveResult:
        """Copy the feeds and blobs of an `.ssb` folder, whose `secret` this node was opened with.

        All that is sound is kept, and `on_problem` gets a line for each thing that is not.
        Nothing is moved unless the node runs on the network that the folder's `config` names.
        """
        move = migrate.Move(self._writer, self._shelf, on_problem, on_progress)
        return await move.run(await asyncio.to_thread(migrate.check_folder, folder, self._home))
