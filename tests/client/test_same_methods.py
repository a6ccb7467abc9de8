"""An attached node and a blocking one have every method of `Node`, with the same signature."""

import inspect
from typing import get_origin

import pytest

from ebt_node import AttachedNode, BlockingNode, Node
from ebt_node.web.json_codec import decoder
from ebt_node.web.operation import Page
from ebt_node.web.operations import every_operation

PUBLIC = [name for name in dir(Node) if not name.startswith("_") and name != "attach"]


def shape(member):
    if isinstance(member, property):
        return "a property", inspect.signature(member.fget).return_annotation
    return list(inspect.signature(member).parameters.values())


@pytest.mark.parametrize("kind", [AttachedNode, BlockingNode])
def test_each_public_method_of_node_is_there_with_the_same_parameters(kind):
    assert "publish" in PUBLIC
    assert [name for name in PUBLIC if not hasattr(kind, name)] == []
    assert {name for name in dir(kind) if not name.startswith("_")} - {"attach"} == set(PUBLIC)
    for name in PUBLIC:
        assert shape(getattr(kind, name)) == shape(getattr(Node, name)), name


def test_an_attached_method_gives_what_nodes_gives_and_a_blocking_one_is_never_awaited():
    for name in PUBLIC:
        own, attached, blocking = (getattr(k, name) for k in (Node, AttachedNode, BlockingNode))
        if not isinstance(own, property):
            assert inspect.signature(attached) == inspect.signature(own), name
            assert inspect.iscoroutinefunction(attached) == inspect.iscoroutinefunction(own), name
            assert not inspect.iscoroutinefunction(blocking), name
    assert shape(BlockingNode.__init__) == shape(Node.__init__)


def test_the_client_can_read_the_result_of_every_operation_but_for_pages():
    for operation in every_operation().values():
        kinds = [kind for arguments in operation.callbacks.values() for kind in arguments]
        if get_origin(operation.result) is not Page:
            assert all(map(decoder, [operation.result, *kinds]))
