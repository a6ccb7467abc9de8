"""A pytest plugin that breaks the engine on purpose: a graft reports success and does nothing."""

from ebt_node.plumtree import Plumtree


def pytest_configure():
    Plumtree.graft = lambda self, key, peer: peer not in self.eager(key)
