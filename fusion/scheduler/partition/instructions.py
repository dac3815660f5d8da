"""Estimates the instructions that values take, and finds those that cost too much to repeat after a broadcast."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable

from fusion.ir.dtypes import DataType, Kind
from fusion.ir.graph import Graph
from fusion.ir.movement import elementwise_ancestors, stretches, view_base
from fusion.ir.ops import DIVISIONS, OPS, TO_FLOAT
from fusion.ir.scalar import ONE
from fusion.ir.tensor import Broadcast, Pad, Pointwise, Reduce, Tensor

SLOW_OPS = frozenset({"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "lgamma", "erfinv"})
"""Ops that take so many instructions that a table of their results, such as RoPE's, is better read than recomputed."""
FUNCTION_INSTRUCTIONS = 10
"""The instructions of a division, or of an elementary function such as `log2`, in FP32."""
COSTLY_INSTRUCTIONS = 24
"""From this many instructions on, an element takes longer to compute than its bytes take to move."""
LAUNCH_INSTRUCTIONS = 1 << 27
"""The instructions that a GPU's threads run in about twice the time that a tiny kernel takes."""
WINDOW_PADS = 4
MAX_BEHIND = 32
"""The most values that are looked at behind a broadcast, so that segmenting stays linear."""


def instructions(x: Tensor) -> int:
    """The instructions that one element of `x` takes, once its operands are in registers."""
    if not isinstance(x, Pointwise):
        return 0
    is_function = x.op != "cast" and (x.op in (*DIVISIONS, "pow") or OPS[x.op].promote is TO_FLOAT)
    is_short = x.approximate or x.op == "rsqrt" or (x.dtype.kind is Kind.INTEGER and len(x.tensors) == 1)
    count = 1 if not is_function else FUNCTION_INSTRUCTIONS // (3 if is_short else 1)
    return count * (3 if x.dtype is DataType.Double or x.op in SLOW_OPS else 1)


def costly_broadcasts(graph: Graph, nbytes: Callable[[Tensor], int], excluded: Container[Tensor]) -> set[Tensor]:
    """The values to compute once and store, instead of for each element that they are broadcast to.

    An example is the scale of a row in FP8 training, which takes a division in FP64, a logarithm and a power. A value
    that goes on from such a one, as the scale's reciprocal does, is stored too, since the same kernel can do that. A
    lone number is computed once by each thread, so it is stored only if it comes from a reduction.
    """
    return {
        source
        for x in graph.nodes
        if isinstance(x, Broadcast) and stretches(x) and (source := view_base(x)) not in excluded
        if _is_costly(source, repeats=nbytes(x) // x.dtype.itemsize)
    }


def gathers_windows(cone: Iterable[Tensor]) -> bool:
    """Whether these values read a window around each element, as pooling and its gradient do, by shifted copies."""
    return sum(isinstance(x, Pad) for x in cone) >= WINDOW_PADS


def _is_costly(x: Tensor, repeats: int) -> bool:
    """Whether computing an element of `x` `repeats` times costs more than a kernel that stores it."""
    behind = list(itertools.islice(elementwise_ancestors(x), MAX_BEHIND))
    count = sum(map(instructions, behind))
    is_repeated = x.numel is not ONE or any(isinstance(each, Reduce) for each in behind)
    return is_repeated and count >= COSTLY_INSTRUCTIONS and count * repeats >= LAUNCH_INSTRUCTIONS
