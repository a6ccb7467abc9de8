"""Checking, explaining and mending what a node holds."""

from ebt_node.node.api.base import Base


class Care(Base):
    pass
