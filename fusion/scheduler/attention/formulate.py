"""Writes the segment of an attention node as formulas."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fusion.ir.arithmetic import cast
from fusion.ir.attention import PARTIAL, SUMMARY_TILE, AttentionGradients, AttentionNode, ScoreGradient, Scores
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.graph import topological
from fusion.ir.index import dot
from fusion.ir.movement import VIEWS, Index
from fusion.ir.scalar import TRUE, Scalar, constant
from fusion.ir.tensor import Full, Iota, Pointwise, ResultOf, Tensor
from fusion.scheduler.attention.bands import Band, as_bool, band_of, narrowed
from fusion.scheduler.attention.formulas import (
    D_SCORE,
    FORWARD_RESULTS,
    GRADIENT_RESULTS,
    SCORE,
    AttentionFormulas,
    Gradients,
)
from fusion.scheduler.formulas import Interface
from fusion.scheduler.gemm.operands import matrix_element
from fusion.scheduler.inline import Inliner
from fusion.scheduler.schedule.buffers import load
from fusion.scheduler.schedule.computes import Store
from fusion.scheduler.schedule.intrinsics import checked
from fusion.scheduler.schedule.nest import Axis
from fusion.scheduler.segment import Segment


def formulate_attention(segment: Segment, node: AttentionNode) -> tuple[AttentionFormulas, Interface]:
    writer = _Writer(segment, node)
    return writer.formulas().map(writer.interface.size), writer.interface


class _Writer:
    def __init__(self, segment: Segment, node: AttentionNode) -> None:
        self.segment, self.node, self.interface = segment, node, Interface()
        self.inliner = Inliner(self._leaf, self.interface.argument, math.inf)
        (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = node.qkv[0].shape, node.qkv[2].shape
        head = Axis("head", heads)
        key_head = head if key_heads is heads else Axis("key_head", key_heads)
        within_head = Axis("query", queries), Axis("key", keys), Axis("dim", dim), Axis("value_dim", value_dim)
        self.axes = Axis("batch", batch), head, key_head, *within_head
        b, h, g, q, k, d, e = (axis.index for axis in self.axes)
        self.at_score = b, h, q, k
        self.at_matrices = (b, h, q, d), (b, g, k, d), (b, g, k, e), (b, h, q, e)
        """The index of the query, the key, the value and the output."""

    def formulas(self) -> AttentionFormulas:
        node, (b, h, q, k) = self.node, self.at_score
        matrices = [matrix_element(x, at, self._stored) for x, at in zip(node.matrices, self.at_matrices)]
        function, whole_mask, tile_kinds, is_kept = node.formulas
        score, mask, keep = (self._element(x, self.at_score) for x in (function, whole_mask, is_kept))
        kinds = self._element(tile_kinds, (b, h, q // SUMMARY_TILE, k // SUMMARY_TILE))
        summary, mask = None if kinds is constant(PARTIAL, kinds.dtype) else kinds, as_bool(mask)
        band = band_of(mask, (q, k)) if summary is None and mask.dtype is DataType.Bool else Band((), mask)
        scale, keep_scale = map(self.interface.argument, node.scalars)
        gradients = self._gradients(node, matrices[3]) if isinstance(node, AttentionGradients) else None
        return AttentionFormulas(
            *self.axes,
            q=matrices[0],
            k=matrices[1],
            v=matrices[2],
            scale=scale,
            score=score,
            band=band.inequalities,
            mask=band.rest,
            summary=summary,
            keep=keep,
            keep_scale=keep_scale,
            stores=tuple(self._stores()),
            gradients=gradients,
        )

    def _gradients(self, node: AttentionGradients, d_output: Scalar) -> Gradients:
        row_max, log_sum, delta = (self._element(x, self.at_score[:3]) for x in node.statistics)
        captured = []
        for x in (x for x in self._results() if x.position >= len(GRADIENT_RESULTS)):
            positions_and_terms = node.captured[x.position - len(GRADIENT_RESULTS)]
            position, term = (self._element(each, self.at_score) for each in positions_and_terms)
            offset = narrowed(checked(cast(position, DataType.Int), x.shape[0], TRUE))
            buffer = self.interface.buffer("out", x, self.segment.writes[x], atomic="sum")
            captured.append(Store(buffer, offset, term))
        derivative = self._element(node.derivative, self.at_score)
        return Gradients(d_output, row_max, log_sum, delta, derivative, tuple(captured), node.deterministic)

    def _stores(self) -> Iterator[Store]:
        indices: Sequence[Index]
        if isinstance(self.node, AttentionGradients):
            results, indices = GRADIENT_RESULTS, self.at_matrices[:3]
        else:
            results, indices = FORWARD_RESULTS, (self.at_matrices[3], self.at_score[:3], self.at_score[:3])
        for x in (x for x in self._results() if x.position < len(results)):
            layout = self.segment.writes[x]
            offset = dot(indices[x.position], layout.strides)
            yield Store(self.interface.buffer("out", x, layout), offset, cast(results[x.position], x.dtype))

    def _results(self) -> list[ResultOf]:
        return sorted((x for x in self.segment.writes if isinstance(x, ResultOf)), key=lambda x: x.position)

    def _element(self, x: Tensor, index: Index) -> Scalar:
        return narrowed(self.inliner.element(x, index))

    def _stored(self, x: Tensor, index: Index) -> Scalar:
        """An element of a matrix, or of a page table, which alone may be computed."""
        return self._load(x, index) if x in self.segment.reads else self.inliner.element(x, index)

    def _leaf(self, x: Tensor, index: Index, guard: Scalar) -> Scalar | None:
        """Positions are computed even if they are stored too, as a mask is only a band if its formula shows that."""
        if isinstance(x, Scores):
            return D_SCORE if isinstance(x, ScoreGradient) else SCORE
        return self._load(x, index, guard) if x in self.segment.reads and not _is_made_of_positions(x) else None

    def _load(self, x: Tensor, index: Index, guard: Scalar = TRUE) -> Scalar:
        layout = self.segment.reads[x]
        return load(self.interface.buffer("in", x, layout), dot(index, layout.strides), guard)


def _is_made_of_positions(x: Tensor) -> bool:
    return x.dtype.kind is not Kind.FLOAT and all(
        isinstance(each, (Iota, Full, Pointwise, *VIEWS)) for each in topological([x])
    )
