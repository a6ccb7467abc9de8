"""Appends whose files are sent as the body, so that no file is ever whole in memory."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import IO, Annotated, Any, cast

from ebt_node.errors import InvalidInputError
from ebt_node.node.attached_files import UNNAMED, Source
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import values as log_values
from ebt_node.storage.formats.messages import Entry
from ebt_node.web import file_stream, home_socket, json_codec
from ebt_node.web.operation import SOCKET_ONLY, Call, Force, Needs, OwnLog, Upload, operation
from ebt_node.web.operations.publishing import (
    Appended,
    Expect,
    Public,
    append_entries,
    say_if_unshared,
)


@operation("POST /api/append/file", Needs.WRITER)
async def append_file(
    call: Call,
    data: Upload,
    log: OwnLog,
    value: Annotated[str, "The entry's value, as JSON."],
    name: Annotated[str, "The file's name."] = UNNAMED,
    public: Public = False,
    expect: Expect = None,
    force: Force = False,
) -> Appended:
    """Add one value to a named log, with the body attached to it."""
    try:
        decoded = log_values.from_json(canonical.loads_unrounded(value))
    except InvalidInputError as error:
        raise InvalidInputError(f"the value: {error}") from None
    last = await call.node.append(
        log, decoded, attach=[(name, data)], public=public, expect=expect, force=force
    )
    return Appended(last.log, last.sequence)


@operation(SOCKET_ONLY, Needs.WRITER, only_own=True)
async def append_files(call: Call, body: Upload) -> Entry:
    """As `append_entries`, with attachments. `files_body` makes the body."""
    arguments = await asyncio.to_thread(file_stream.Part(body).whole, home_socket.MAX_BODY_BYTES)
    log, values, names, options = json_codec.loads(arguments)
    files = [(name, cast(IO[bytes], file_stream.Part(body))) for name in names]
    last = await call.node.append(log, *map(log_values.from_json, values), attach=files, **options)
    if last.sequence == len(values):
        await say_if_unshared(call, log)
    return replace(last, value=None)


def files_body(
    log: str,
    values: list[Any],
    sources: Sequence[Source],
    public: bool,
    expect: int | None,
    force: bool,
) -> IO[bytes]:
    """The values are in their JSON form."""
    options = {"public": public, "expect": expect, "force": force}
    append_entries.check({"log": log, "values": values, **options})
    arguments = json_codec.dumps([log, values, [source.name for source in sources], options])
    return cast(IO[bytes], file_stream.Body(arguments, sources))
