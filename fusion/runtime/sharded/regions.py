"""Cuts the graph of one region out of a rank's program.

That program has constant extents. Each distinct size that varies from call to call becomes a symbol here, so that a
new batch size reuses the kernels of the previous one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from fusion.ir import Check, DataType, Graph, Output, Scalar, Tensor
from fusion.ir.arithmetic import apply, cast, symbols
from fusion.ir.extern import sdpfa
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.passes.verify import verify
from fusion.ir.primitives import placeholder
from fusion.ir.scalar import TRUE, ZERO, as_index, symbol
from fusion.ir.subgraph import cut_out
from fusion.ir.tensor import Operand, Pad, Reshape, Slice
from fusion.runtime.sharded.timeline import Compute


def region_graph(compute: Compute, varies: Callable[[int], bool]) -> tuple[Graph, tuple[Operand, ...]]:
    """The graph, and what each of its inputs stands for: a stored value, a symbol of the whole graph, or a constant."""
    numbers: dict[Scalar, Scalar] = {}
    named: dict[tuple[str, int], Scalar] = {}

    def number(role: str, value: int) -> Scalar:
        made = named.setdefault((role, value), symbol(f"{role}{len(named)}", DataType.Index, low=0))
        numbers[made] = as_index(value)
        return made

    def extent(size: Scalar) -> Scalar:
        return number("local", size.value) if varies(size.value) else size

    def start(offset: Scalar, along: Scalar) -> Scalar:
        if not offset.is_constant or offset.value <= 0 or along.is_constant:
            return offset
        unit = math.gcd(offset.value, VECTOR_BYTES)  # What divides it decides if vectors are aligned.
        return number("start", offset.value // unit) * unit

    def diagonal(offset: int) -> Scalar:
        size = cast(number("diagonal", abs(offset)), DataType.Int)
        return size if offset > 0 else apply("neg", size)

    checks: dict[Scalar, Check] = {}

    def with_symbols(original: Tensor, x: Tensor) -> Tensor:
        operands = list(x.operands)
        if isinstance(x, Slice | Pad) and x.rank:
            operands[-x.rank :] = map(start, x.scalars[-x.rank :], x.source.shape)
        made = replace(x, operands=tuple(operands), shape=tuple(map(extent, x.shape)))
        if sdpfa.is_sdpfa(x) and (offset := sdpfa.options(x).diagonal.value):
            has_fixed_lengths = all(each.shape[-2].is_constant for each in sdpfa.qkv(x))
            made = made if has_fixed_lengths else sdpfa.with_diagonal(made, diagonal(offset))
        numbers.update({found: found for each in x.scalars for found in symbols(each)})
        # This tells the specialiser which sizes are products of others.
        if isinstance(made, Reshape) and made.numel is not ZERO:
            same = apply("eq", made.source.numel, made.numel)
            if same is not TRUE:
                checks[same] = Check(same, "a reshape changes the size of a shard")
        return made

    roots = [*compute.reads, *compute.results, *compute.writes.values()]
    new = cut_out(roots, set(compute.reads), with_symbols, lambda x: placeholder([*map(extent, x.shape)], x.dtype))
    bound = {size for x in compute.reads for size in new[x].shape}
    passed = {made: origin for made, origin in numbers.items() if made not in bound}
    written = (Output(new[x], compute.reads.index(target), returned=False) for target, x in compute.writes.items())
    outputs = (*(Output(new[x]) for x in compute.results), *written)
    return verify(new.graph(outputs, passed, checks.values())), (*compute.reads, *passed.values())
