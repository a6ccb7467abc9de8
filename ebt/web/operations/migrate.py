"""Moving in from an `.ssb` folder."""

from collections.abc import Callable

from ebt_node.node.maintenance.migrate import MoveResult
from ebt_node.web.operation import SOCKET_ONLY, Call, Needs, OnProgress, operation


@operation(SOCKET_ONLY, Needs.WRITER)
async def move_in(
    call: Call,
    folder: str,
    on_problem: Callable[[str], object] | None = None,
    on_progress: OnProgress = None,
) -> MoveResult:
    return await call.node.move_in(folder, on_problem=on_problem, on_progress=on_progress)
