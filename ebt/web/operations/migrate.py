"""Moving in from an `.ssb` folder."""

from ebt_node.node.maintenance.migrate import MoveResult
from ebt_node.web.operation import Call, Needs, operation

# A damaged log can have a problem for each of a million records.
MAX_PROBLEMS_SHOWN = 50


@operation(None, Needs.WRITER)
async def move_in(call: Call, folder: str) -> MoveResult:
    problems = 0

    def on_problem(text: str) -> None:
        nonlocal problems
        problems += 1
        if problems <= MAX_PROBLEMS_SHOWN:
            call.notice(text)

    done = await call.node.move_in(folder, on_problem=on_problem, on_progress=call.progress)
    if problems > MAX_PROBLEMS_SHOWN:
        call.notice(f"and {problems - MAX_PROBLEMS_SHOWN:,} more problems")
    return done
