"""nvFuser's `Expr` classes. Each records one builder call, for `repr`, for comparing programs and for walking them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any


class Statement:
    """The base class of both handles and `Expr`s."""

    _made_in: Expr | None = None
    """The call that first returned it."""


class Expr(Statement):
    """One call that the user made."""

    def __init__(
        self, name: str, arguments: Iterable[Any], keywords: Mapping[str, Any], result: Any, subject: Any = None
    ) -> None:
        self.name, self.result = name, result
        self.subject: Any = subject if isinstance(subject, Statement) else None
        """The handle whose method was called, or None if the call was of a function."""
        self.arguments = [_frozen(each) for each in arguments]
        self.keywords = {key: _frozen(each) for key, each in keywords.items()}
        self.results = list(result) if isinstance(result, list | tuple) else [result]
        for each in self.results:
            if isinstance(each, Statement) and each._made_in is None:
                each._made_in = self

    def inputs(self) -> list[Any]:
        """The handles among its arguments."""
        lists = (each if isinstance(each, list) else [each] for each in (*self.arguments, *self.keywords.values()))
        return [each for entries in lists for each in entries if isinstance(each, Statement)]

    def input(self, index: int) -> Any:
        return _entry(self.inputs(), index, "inputs")

    def output(self, index: int) -> Any:
        return _entry(self.results, index, "outputs")

    def __repr__(self) -> str:
        return f"{', '.join(map(repr, self.results))} = {self.name}({', '.join(map(repr, self.inputs()))})"


class BroadcastOp(Expr):
    """A call of `broadcast` or `broadcast_in_dim`."""


class ReshapeOp(Expr):
    """A call of `reshape`."""


class SqueezeOp(Expr):
    """A call of `squeeze`."""


class Split(Expr):
    """The split of one axis into an outer and an inner one."""

    def outer(self) -> Any:
        return self.output(0)

    def inner(self) -> Any:
        return self.output(1)


class Merge(Expr):
    """The merge of an outer and an inner axis into one."""

    def outer(self) -> Any:
        return self.input(0)

    def inner(self) -> Any:
        return self.input(1)


KINDS = {"broadcast": BroadcastOp, "broadcast_in_dim": BroadcastOp, "reshape": ReshapeOp, "squeeze": SqueezeOp}


def _frozen(value: Any) -> Any:
    """A shallow copy of a list or a dict, which the caller may change after the call."""
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Collection) and not isinstance(value, str) else value


def _entry(entries: Sequence[Any], index: int, kind: str) -> Any:
    if not -len(entries) <= index < len(entries):
        raise RuntimeError(f"index {index} is out of range for an op with {len(entries)} {kind}")
    return entries[index]
