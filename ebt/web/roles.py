"""The kinds of caller that the HTTP API tells apart."""

import enum


class Role(enum.IntEnum):
    """Who calls. Each may do all that those before it may."""

    DASHBOARD = enum.auto()  # A browser that has signed in.
    READ_ONLY = enum.auto()  # A token made with `--read-only`.
    READ_WRITE = enum.auto()  # Any other token that was made.
    OWNER = enum.auto()  # The home's own token, or its socket.
