"""A scenario's settings are one dataclass, from which its command's options are made.

The class's docstring is the command's help. A field may be an int, float, str, bool or Path, one
of those or None, or a tuple of str for an option that repeats.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from ebt_node import spelling
from ebt_node.checks import check_choice, check_order, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.sim.latency import LATENCY_MODELS
from ebt_node.sim.limits import MAX_BANDWIDTH, MAX_NODES, MAX_SECONDS
from ebt_node.sim.network import Network
from ebt_node.sim.trace import Trace

T = TypeVar("T")


_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_TRUTHS = {"true": True, "false": False}


def option(default: T, help: str, choices: Collection[str] = ()) -> T:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class LinkSettings:
    """The model network."""

    seed: int = option(1, "The same seed gives the same run.")
    latency: str = option("uniform", "How a pair's delay is drawn.", LATENCY_MODELS)
    min_latency: float = option(0.01, "The shortest one-way delay, in seconds.")
    max_latency: float = option(0.15, "The longest one-way delay, in seconds.")
    loss: float = option(0.0, "The share of frames that links lose.")
    retransmit: bool = option(False, "Lost frames come late, as over TCP, instead of never.")
    detection: float = option(1.0, "Seconds until a node notices that a link is dead.")
    bandwidth: int | None = option(None, "Bytes a second that each node can send, and receive.")
    trace: Path | None = option(None, "Write every event to this file.")  # noqa: RUF009

    def __post_init__(self) -> None:
        check_choice(self, "latency", LATENCY_MODELS)
        check_range(self, "min_latency", "max_latency", "detection", low=0, high=MAX_SECONDS)
        check_order(self, "min_latency", "max_latency")
        check_range(self, "loss", low=0, high=1)
        if self.bandwidth is not None:
            check_range(self, "bandwidth", low=1, high=MAX_BANDWIDTH)

    def check_nothing_is_lost(self) -> None:
        if self.loss and not self.retransmit:
            raise InvalidInputError("EBT needs links that lose nothing for good; use retransmit")

    def network(self, trace: Trace | None = None) -> Network:
        return Network(
            self.seed,
            LATENCY_MODELS[self.latency](self.seed, self.min_latency, self.max_latency),
            loss=self.loss,
            retransmit=self.retransmit,
            detection=self.detection,
            bandwidth=self.bandwidth,
            trace=trace,
        )


@dataclass(frozen=True, kw_only=True)
class NetworkSettings(LinkSettings):
    """What most scenarios have in common."""

    nodes: int = option(100, "How many nodes start.")
    plot: Path | None = option(None, "Draw the results in this .png, .svg or .pdf.")  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "nodes", low=2, high=MAX_NODES)
        if self.plot is not None:
            _check_plot_path(self.plot)
            if self.plot == self.trace:
                raise InvalidInputError("plot and trace name the same file; give each its own")


def kinds(settings: type) -> dict[str, Any]:
    """Each field's type, without `| None`, and with `tuple` for any tuple."""
    hints = get_type_hints(settings)
    found = {}
    for item in fields(settings):
        kind = hints[item.name]
        if isinstance(kind, UnionType):
            kind = next(part for part in get_args(kind) if part is not NoneType)
        found[item.name] = get_origin(kind) or kind
    return found


def build(settings: type[T], values: Mapping[str, object]) -> T:
    """Make settings from plain values or from their text. None stands for the default."""
    known = kinds(settings)
    for name in values:
        _check_known(name, known)
    given = {name: value for name, value in values.items() if value is not None}
    return settings(**{name: _convert(name, known[name], value) for name, value in given.items()})


def tuned(settings: T, changes: Iterable[str]) -> T:
    """A copy of a dataclass after changes like `d=8` or `scoring.topic_cap=20`."""
    parent: Any = settings
    settable = {
        name: kind
        for name, kind in kinds(type(settings)).items()
        if kind in _KIND_NAMES or is_dataclass(kind)
    }
    values: dict[str, object] = {}
    nested: dict[str, list[str]] = {}
    for change in changes:
        path, equals, text = (part.strip() for part in change.partition("="))
        if not equals:
            raise InvalidInputError(f"cannot set {change!r}; write it as NAME=VALUE")
        name, dot, rest = path.replace("-", "_").partition(".")
        _check_known(name, settable)
        if is_dataclass(settable[name]) != bool(dot):
            example = f"{name}=VALUE" if dot else f"{name}.NAME=VALUE"
            raise InvalidInputError(f"cannot set {change!r}; write it as {example}")
        if dot:
            nested.setdefault(name, []).append(f"{rest}={text}")
        else:
            values[name] = _convert(name, settable[name], text)
    values |= {name: tuned(getattr(parent, name), inner) for name, inner in nested.items()}
    changed: T = replace(parent, **values)
    return changed


def _check_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InvalidInputError(f"there is no setting {name!r}; {spelling.cure(name, known)}")


def _convert(name: str, kind: Any, value: Any) -> object:
    try:
        if kind is tuple:
            return (value,) if isinstance(value, str) else tuple(map(str, value))
        if kind is bool:
            return _TRUTHS[str(value).lower()]
        if kind is int:
            return int(str(value))  # By way of text, so that 1.5 and True are refused.
        return kind(value)
    except (KeyError, TypeError, ValueError):
        wanted = _KIND_NAMES.get(kind, f"a {kind.__name__.lower()}")
        raise InvalidInputError(f"{name} is {value!r}; give {wanted}") from None


def _check_plot_path(path: Path) -> None:
    """A long run must not end in a plot that cannot be saved."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InvalidInputError(f"plot is {str(path)!r}; end its name in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise InvalidInputError(f"plot is in {str(path.parent)!r}, which is no folder; make it")
