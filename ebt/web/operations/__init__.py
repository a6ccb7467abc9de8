"""All that a node can be asked to do, a module for each subject. See `ebt_node.web.operation`."""

import pkgutil
from functools import cache
from importlib import import_module

from ebt_node.web.operation import AnyOperation, Operation


@cache
def every_operation() -> dict[str, AnyOperation]:
    found: dict[str, AnyOperation] = {}
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        for member in vars(import_module(module.name)).values():
            if isinstance(member, Operation) and found.setdefault(member.name, member) != member:
                raise TypeError(f"two operations are called {member.name}")
    return found
