"""Asks eager about the writes of Dynamo's graph that it may refuse: into overlapping memory, or of another type."""

from __future__ import annotations

import operator
import re
import types
import warnings
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusion.frontend.dynamo.internals import is_plain_example, outside_tracing, tree_leaves
from fusion.frontend.dynamo.nodes import SYMBOLIC

_ASSIGNMENTS = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_OPERATORS = frozenset(getattr(operator, name) for name in _ASSIGNMENTS.split())
_ABOUT_THE_TARGET = re.compile("single memory location|dtype|scalar type")
"""Stand-ins hold arbitrary values, so any other error says nothing of the real call."""


def refused_write(node: fx.Node) -> Exception | None:
    """Eager's error for a node that writes in place, or None. All devices have the same rules, so a CPU is asked."""
    if not (written := written_by_torch(node)):
        return None
    if not all(map(_is_plain, (each.meta.get("example_value") for each in node.all_input_nodes))):
        return None
    arguments, options = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["example_value"])
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    if not any(_is_doubtful(each.meta["example_value"], tensors, is_out="out" in options) for each in written):
        return None
    with outside_tracing(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            memory: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
            arguments, options = fx.node.map_aggregate((arguments, options), lambda x: _stand_in(x, memory))
            function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            function(*arguments, **options)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            return error.with_traceback(None) if _ABOUT_THE_TARGET.search(str(error)) else None
    return None


def written_by_torch(node: fx.Node) -> list[fx.Node]:
    """The nodes that a call of torch's own writes in place. Any other function could have further effects."""
    if node.op == "call_method":
        name = str(node.target)
    elif isinstance(node.target, types.BuiltinFunctionType) and node.op == "call_function":
        name = node.target.__name__
    else:
        return []
    is_in_place = node.target in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "set_")
    targets = node.kwargs.get("out") or (node.args[:1] if is_in_place and not name.startswith("_") else ())
    return [each for each in tree_leaves(targets) if isinstance(each, fx.Node)]


def _is_plain(x: object) -> bool:
    if isinstance(x, SYMBOLIC):
        return x.node.hint is not None
    return is_plain_example(x) and not has_free_unbacked_symbols(x)


def _is_doubtful(target: object, tensors: list[torch.Tensor], *, is_out: bool) -> bool:
    """Whether the target shares memory with another operand, or is an `out` of another type than an operand."""
    if not isinstance(target, torch.Tensor):
        return False
    sharing = [x for x in tensors if x.untyped_storage() is target.untyped_storage()]
    return len(sharing) > 1 or (is_out and any(x.dtype != target.dtype for x in tensors))


def _hint(x: Any) -> Any:
    return x.node.hint if isinstance(x, SYMBOLIC) else x


def _stand_in(x: Any, memory: dict[torch.UntypedStorage, torch.UntypedStorage]) -> Any:
    """A tensor with the same layout, which shares memory with the same others. Only the pages in use become real."""
    if not isinstance(x, torch.Tensor):
        return _hint(x)
    if (storage := x.untyped_storage()) not in memory:
        memory[storage] = torch.UntypedStorage(_hint(storage.nbytes()), device="cpu")  # type: ignore[no-untyped-call]
    layout = _hint(x.storage_offset()), [*map(_hint, x.shape)], [*map(_hint, x.stride())]
    made = torch.empty(0, dtype=x.dtype, device="cpu").set_(memory[storage], *layout)
    return made if made.is_floating_point() else made.zero_()
