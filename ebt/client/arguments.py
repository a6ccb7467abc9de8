"""Turns the arguments of `Node`'s methods into those that an operation takes."""

import inspect
from collections.abc import Callable
from typing import Any

from ebt_node.node.arguments import check_timeout
from ebt_node.storage.encoding import canonical
from ebt_node.web.operation import AnyOperation

# JSON has no infinity, so this stands for a timeout that never ends.
FOR_EVER_SECONDS = 1e9


def binder(method: Callable[..., Any], operation: AnyOperation) -> Callable[..., dict[str, Any]]:
    """A function that names the arguments of a call of `method`, and adds its defaults.

    `Node` takes any value for a flag, and an operation only True or False.
    """
    signature = inspect.signature(method)
    names = list(signature.parameters)[1:]
    if missing := set(names) - {*operation.parameters, *operation.callbacks}:
        raise TypeError(f"the operation {operation.name} must take {missing}, as `Node` does")
    flags = [name for name in names if isinstance(signature.parameters[name].default, bool)]

    def by_name(*arguments: Any, **keywords: Any) -> dict[str, Any]:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = {name: bound.arguments[name] for name in names}
        return given | {name: bool(given[name]) for name in flags}

    return by_name


def sendable(content: object) -> Any:
    """Refuses what `Node` would, such as a number for a key, which `json` would turn into text."""
    canonical.compact(content)
    # The operation takes no other type, and the node refuses "" with the error that `Node` gives.
    return content if isinstance(content, dict | str) else ""


def finite_seconds(timeout: float) -> float:
    check_timeout(timeout)
    return float(min(timeout, FOR_EVER_SECONDS))
