"""Reads the nodes of Dynamo's graph, which has the program's own spelling of each op."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import is_plain_example
from fusion.frontend.dynamo.nodes import SYMBOLIC, method_name, traced_value
from fusion.frontend.dynamo.tracing.identities import storage_of

_AUGMENTED = frozenset("iadd isub imul itruediv ifloordiv imod ipow iand ior ixor setitem".split())  # noqa: SIM905
_REFUSAL = "attention_refusal"


class Mismatch(Exception):
    """The nodes are not attention that a kernel can run. A message says why, if it is worth telling."""


def value_of(x: Any) -> Any:
    """Dynamo's example of a node. Any other argument stays as it is."""
    return x.meta.get("example_value") if isinstance(x, fx.Node) else x


def is_tensor(x: Any) -> bool:
    return isinstance(value_of(x), torch.Tensor)


def are_plain(nodes: Iterable[Any]) -> bool:
    return all(is_plain_example(value_of(x)) for x in nodes)


def name_of(x: Any) -> str:
    """The name of the function of torch's or Python's that a node calls, or of the method or attribute."""
    if not isinstance(x, fx.Node):
        return ""
    if x.target is getattr:
        return str(x.args[1])
    package = "torch" if isinstance(x.target, str) else str(getattr(x.target, "__module__", "")).partition(".")[0]
    return (
        method_name(x) if package in ("torch", "_operator") and getattr(x.target, "namespace", "aten") == "aten" else ""
    )


def named(node: fx.Node, *names: str, **defaults: Any) -> dict[str, Any]:
    """A call's arguments by name. `names` and then `defaults` are its parameters, in order."""
    return {**defaults, **dict(zip((*names, *defaults), node.args, strict=False)), **node.kwargs}


def static(x: Any) -> Any:
    """The value of a number. Dynamo compiles again if one that is symbolic changes."""
    value = value_of(x)
    if isinstance(value, torch.Tensor) or (isinstance(value, SYMBOLIC) and traced_value(value) is None):
        raise Mismatch("one of its numbers depends on data")
    return guard_scalar(value) if isinstance(value, SYMBOLIC) else value


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are known to be equal."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))
    return statically_known_true(a == b)


def is_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"))


def may_be_written(tensors: Collection[fx.Node], start: fx.Node, end: fx.Node) -> bool:
    """Whether a node between `start` and `end` may write to one of the tensors."""
    storages = {storage_of(x) for x in tensors if value_of(x)._version}
    node = start.next
    while storages and node < end:
        is_opaque = not name_of(node) or "out" in node.kwargs or node.kwargs.get("inplace")
        touched = node.all_input_nodes if is_opaque else node.all_input_nodes[:1] * is_in_place(node)
        if any(storage_of(x) in storages for x in touched):
            return True
        node = node.next
    return False


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def note_refusal(node: fx.Node, reason: Mismatch) -> None:
    """Leaves the reason with the node. Tracing hands it on to the ATen ops that come of it, in both passes."""
    if str(reason):
        node.meta["custom"] = {**node.meta.get("custom", {}), _REFUSAL: str(reason)}


def why_not_generated(node: fx.Node) -> str | None:
    """For an ATen op that was traced from attention, the reason why that attention got no kernel."""
    reason: str | None = node.meta.get("custom", {}).get(_REFUSAL)
    return reason
