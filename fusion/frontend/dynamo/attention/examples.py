"""Reads the nodes of Dynamo's graph, which has the program's own spelling of each op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true, sym_eq

from fusion.frontend.dynamo.internals import is_plain_example
from fusion.frontend.dynamo.nodes import SYMBOLIC, method_name, traced_value

_NAMESAKES = ("torch.masked", "torch.sparse")
"""The packages whose functions have the names of plain ops, and other meanings."""
_REFUSAL = "attention_refusal"


class Mismatch(Exception):
    """The nodes are not attention that a kernel can run. A message says why, if it is worth telling."""


def value_of(x: Any) -> Any:
    """Dynamo's example of a node. Any other argument stays as it is."""
    return x.meta.get("example_value") if isinstance(x, fx.Node) else x


def is_tensor(x: Any) -> bool:
    return isinstance(value_of(x), torch.Tensor)


def require_plain(nodes: Iterable[Any]) -> None:
    if not all(is_plain_example(value_of(x)) for x in nodes if is_tensor(x)):
        raise Mismatch("it has a tensor subclass, or is under a function transform")


def name_of(x: Any) -> str:
    """The name of the function of torch's or Python's that a node calls, or of the method or attribute."""
    if not isinstance(x, fx.Node):
        return ""
    if x.target is getattr:
        return str(x.args[1])
    module = "torch" if isinstance(x.target, str) else str(getattr(x.target, "__module__", ""))
    is_known = module.partition(".")[0] in ("torch", "_operator") and not module.startswith(_NAMESAKES)
    return method_name(x) if is_known and getattr(x.target, "namespace", "aten") == "aten" else ""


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
