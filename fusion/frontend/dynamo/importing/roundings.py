"""Skips the rounding between fused narrow ops, where no other part of the program could tell."""

from __future__ import annotations

from fusion.ir import Graph, Tensor
from fusion.ir.dtypes import Kind
from fusion.ir.movement import VIEWS
from fusion.ir.passes.precision import compared_values
from fusion.ir.tensor import Pointwise


def skip_roundings(graph: Graph) -> Graph:
    """Keeps a value in FP32 if only one op uses it, and it leads to no decision. A pinned cast always stays."""
    outputs, compared = {output.value for output in graph.outputs}, compared_values(graph)

    def may_skip(x: Tensor) -> bool:
        users = graph.users[x]
        is_private = all(map(_is_implicit, users)) and len({each for user in users for each in graph.users[user]}) == 1
        is_rounding = _is_implicit(x) and x.dtype.is_narrow and not _centres_codes(x.source)
        return is_rounding and is_private and x not in compared and x not in outputs

    originals = iter(graph.nodes)

    def rule(x: Tensor) -> Tensor:
        original = next(originals)
        return x.source.source if _is_implicit(original) and may_skip(original.source) else x

    return graph.rewritten(rule)


def _is_implicit(x: Tensor) -> bool:
    """Whether `x` is a cast that the importer put around a narrow op, and not one that the program has."""
    return isinstance(x, Pointwise) and x.op == "cast" and x.approximate


def _centres_codes(x: Tensor) -> bool:
    """Whether `x` takes a zero point from integer codes. If it is rounded, one instruction does it for two codes."""
    if not (isinstance(x, Pointwise) and x.op in ("add", "sub") and len(x.tensors) == 2):
        return False
    codes = x.source
    while isinstance(codes, VIEWS) or (
        isinstance(codes, Pointwise) and codes.op == "cast" and codes.dtype.kind is Kind.FLOAT
    ):
        codes = codes.source
    return codes.dtype.kind is Kind.INTEGER
