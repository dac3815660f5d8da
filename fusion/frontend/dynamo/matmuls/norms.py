"""Splits an RMS norm between the GEMM before it and the GEMMs after it, so that no kernel passes over its input.

The norm's factor `r` is constant along a row, so `(h * r * weight) @ W` is `r * ((h * weight) @ W)`. The epilogue that
computes `h` also stores `h * weight`, and the mean of the squares in each block of columns. A tiny kernel turns those
into `r`, which the readers apply to their accumulators.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusion.frontend.dynamo.importing.matmuls import dispatcher_for
from fusion.frontend.dynamo.matmuls.editor import Editor, may_move
from fusion.frontend.dynamo.matmuls.excerpts import Excerpt
from fusion.frontend.dynamo.matmuls.matrices import as_product, elements, extent
from fusion.frontend.dynamo.matmuls.norm_patterns import Norm, as_norm
from fusion.frontend.dynamo.nodes import called, example, first
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.options import Options
from fusion.frontend.dynamo.passes.pinning import mark_pinned
from fusion.ir.extern.matmuls import row_scaled_mm
from fusion.scheduler.device import Device
from fusion.scheduler.gemv.problem import MOST_ROWS
from fusion.scheduler.tma import SWIZZLE_BYTES

LEAST_GAIN = 1.05
"""The expected speed-up from which a norm is split. With a short K, the cost model overrates a split by nearly that."""
BLOCK_WIDTH = 64
"""The most columns in one partial sum. It divides the widths of all the fastest tiles."""
MOST_SAVED = 0.8
"""A split saves one read of the norm's input, and at most this share of that remains after the epilogues' new work."""


def split_norms(editor: Editor, options: Options) -> None:
    """Splits each norm for which that pays. Equal layers are weighed once."""
    verdicts: dict[Hashable, bool] = {}
    chosen = []
    for norm in filter(None, map(as_norm, editor.graph.nodes)):
        if elements(norm.scaling) >= editor.least_elements and not _streams(norm, options) and _may_pay(norm, options):
            today = Excerpt(nodes := [*_surroundings(norm)], options)
            if (key := (today.key, nodes.index(norm.total))) not in verdicts:
                verdicts[key] = _pays(norm, today, Excerpt(nodes, options))
            if verdicts[key]:
                chosen.append(norm.total)
    if chosen:
        mark_pinned(editor.graph)
    for norm in filter(None, map(as_norm, chosen)):
        _split(editor, norm)


def _streams(norm: Norm, options: Options) -> bool:
    """Whether its readers have so few rows that they may compute the whole norm themselves, which beats a split."""
    *rows, _ = (normed := example(norm.scaling)).shape
    is_few = statically_known_true(math.prod(rows) <= MOST_ROWS)
    return is_few and dispatcher_for(options, normed.device).may_stream


def _may_pay(norm: Norm, options: Options) -> bool:
    """Spares wide models a trial, by comparing the most that a split saves with the least that the matmuls take."""
    target, itemsize = dispatcher_for(options, example(norm.scaling).device).target, torch.bfloat16.itemsize
    assert target.costs is not None and isinstance(target.device, Device)
    producer = as_product(norm.producer)
    multiply_adds = (producer.k if producer else 0) + sum(extent(each.node, 1) for each in norm.readers)
    rate = target.device.sm_count * target.costs.mma_elements * SWIZZLE_BYTES / itemsize
    saved, least = MOST_SAVED * itemsize / target.costs.dram_bytes, multiply_adds / rate
    return least + saved >= LEAST_GAIN * least


def _pays(norm: Norm, today: Excerpt, trial: Excerpt) -> bool:
    """A reader that cuBLAS runs must stay there. The estimates cannot tell what it would lose in a kernel of ours."""
    if any(today.copies[each.node] in today.in_aten for each in norm.readers):
        return False
    copy = as_norm(trial.copies[norm.total])
    assert copy is not None
    _split(Editor(trial.graph, least_elements=1), copy)
    is_faster = copy.producer not in trial.in_aten and today.cycles() >= LEAST_GAIN * trial.cycles()
    return is_faster and trial.shared_launches() >= today.shared_launches()


def _surroundings(norm: Norm) -> Iterator[Node]:
    """The nodes from the producer to the end of the last reader's epilogue."""
    node = norm.producer
    while node <= norm.readers[-1].node or may_move(node):
        if node.op == "call_function":
            yield node
        node = node.next


def _split(editor: Editor, norm: Norm) -> None:
    total, squares, factor = norm.total, first(norm.total), norm.factor
    *rows, width = example(squares).shape
    block = math.gcd(width, BLOCK_WIDTH)
    with editor.graph.inserting_before(total):
        sizes = [x if isinstance(x, int) else editor.call(aten.sym_size.int, squares, n) for n, x in enumerate(rows)]
        blocks = editor.call(aten.view.default, squares, [*sizes, width // block, block])
        total.update_arg(0, editor.call(called(total), blocks, [-1]))
    with editor.graph.inserting_before(norm.readers[0].node):
        product = _cast(editor, norm.scaled, torch.float32)
        for weight in norm.weights:
            wide = _cast(editor, weight, torch.float32) if isinstance(weight, Node) else weight
            product = editor.call(aten.mul.Tensor, product, wide)
        a = editor.call(aten.view.default, _cast(editor, product, torch.bfloat16), [-1, width])
        if norm.scaling.target is aten.div.Tensor:
            factor = editor.call(aten.reciprocal.default, factor)
        factors = editor.call(aten.view.default, factor, [-1, 1])
    for node, _, b, bias in norm.readers:
        with editor.graph.inserting_before(node):
            editor.replace(node, editor.call(row_scaled_mm, a, b, factors, *([] if bias is None else [bias])))


def _cast(editor: Editor, x: Node, dtype: torch.dtype) -> Node:
    return x if example(x).dtype is dtype else editor.call(aten._to_copy.default, x, dtype=dtype)
