"""Pads the sizes of matmuls that would keep tensor cores from reading their operands in whole vectors.

The padding and the slice that drops it again are ordinary ops, which fuse into the kernels on either side.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from fusion.frontend.dynamo.nodes import MATMULS, example, first
from fusion.frontend.dynamo.ops.table import aten
from fusion.frontend.dynamo.passes.skewing import skew_matmuls
from fusion.ir.layout import VECTOR_BYTES
from fusion.scheduler.partition.dispatch import allows_tf32

PADDED_BYTES = 128
"""A padded row is a multiple of this, which is a whole cache line."""
LOST_PER_OPERATION = 100
"""A misaligned matmul runs several times slower. For this many FLOPs, it loses the time that moving a byte takes."""
LAUNCH_BYTES = 16 << 20
"""The bytes that memory could move in the time that the extra launches take."""


def pad_matmuls(graph: Graph) -> None:
    skew_matmuls(graph, [node for node in graph.nodes if node.target in MATMULS and any(_widths(node))])
    padder = _Padder(graph)
    for node in list(graph.nodes):
        if node.target in MATMULS and any(widths := _widths(node)):
            padder.rewrite(node, *widths)


def _widths(node: Node) -> tuple[int, int, int]:
    """The padding to add to M, N and K. All are 0 if the copies would cost more than they save."""
    a, b = map(example, _operands(node)[-2:])
    sizes = a.shape[-2], b.shape[-1], a.shape[-1]
    m, n, k = typical = [_typical(size) for size in sizes]
    # Only a dim that is contiguous in an operand, or in the result, decides where rows start.
    by_columns = [_typical(each.stride(-1)) != 1 for each in (a, b)]
    starts_rows = by_columns[0], True, not by_columns[0] or by_columns[1]
    misaligned = [
        isinstance(size, int) and size > 1 and matters and size * a.itemsize % VECTOR_BYTES != 0
        for size, matters in zip(sizes, starts_rows, strict=True)
    ]
    copied = sum(
        2 * typical[i] * typical[j] * a.itemsize for i, j in ((0, 1), (0, 2), (1, 2)) if misaligned[i] or misaligned[j]
    )
    batch = _typical(a.shape[0]) if a.dim() == 3 else 1
    pays = _suits_tensor_cores(a.dtype) and batch * (2 * m * n * k / LOST_PER_OPERATION - copied) > LAUNCH_BYTES
    dm, dn, dk = (-size % (PADDED_BYTES // a.itemsize) * (pays and bad) for size, bad in zip(typical, misaligned))
    return dm, dn, dk


def _suits_tensor_cores(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) or (dtype is torch.float32 and allows_tf32())


def _operands(node: Node) -> list[Node]:
    return [each for each in node.args if isinstance(each, Node)]


def _typical(size: torch.SymInt | int) -> int:
    return size if isinstance(size, int) else int(size.node.hint or 0)


class _Padder:
    """Rewrites the matmuls of one graph, which share the padded copies of their operands."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.padded = functools.cache(self._padded)

    def rewrite(self, node: Node, m: int, n: int, k: int) -> None:
        *bias, a, b = _operands(node)
        with self.graph.inserting_before(node):
            for each in bias:
                shape = (1, 1, *example(each).shape)
                bias = [self.padded(each, m * (_typical(shape[-2]) != 1), n * (_typical(shape[-1]) != 1))]
            result = self.call(node.target, *bias, self.padded(a, m, k), self.padded(b, k, n), **node.kwargs)
            self._replace(node, self._unpadded(result, m, n))

    def _padded(self, x: Node, rows: int, columns: int) -> Node:
        """`x` with more rows and columns, in its own memory order. A matrix and its transpose share one copy."""
        if not (rows or columns):
            return x
        value = example(x)
        if x.target is aten.t.default and value.dim() == 2:
            return self.call(aten.t.default, self.padded(first(x), columns, rows))
        if value.dim() > 1 and _typical(value.stride(-2)) == 1 != _typical(value.stride(-1)):
            transposed = self.call(aten.transpose.int, x, -2, -1)
            return self.call(aten.transpose.int, self.padded(transposed, columns, rows), -2, -1)
        padded = self.call(aten.constant_pad_nd.default, x, [0, columns, 0, rows][: 2 * value.dim()])
        if columns and value.dim() == 2:
            self._sum_columns_of(padded, x, columns)
        return padded

    def _sum_columns_of(self, padded: Node, x: Node, columns: int) -> None:
        """Makes a bias's gradient sum the padded copy, so that the kernel which writes the copy can sum it too."""
        for user in list(x.users):
            if user.target is aten.sum.dim_IntList and user.args[1] == [0] and user > padded:
                with self.graph.inserting_before(user):
                    total = self.call(user.target, padded, *user.args[1:], **user.kwargs)
                    self._replace(user, self._unpadded(total, 0, columns))

    def _unpadded(self, x: Node, rows: int, columns: int) -> Node:
        """`x` without its padding. It is a copy, as the result must have eager's strides."""
        for dim, width in ((-2, rows), (-1, columns)):
            x = self.call(aten.slice.Tensor, x, dim, 0, -width) if width else x
        return self.call(aten.clone.default, x, memory_format=torch.contiguous_format) if rows or columns else x

    def _replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def call(self, target: Any, *arguments: Any, **options: Any) -> Node:
        node = self.graph.call_function(target, arguments, options)
        values = [example(each) if isinstance(each, Node) else each for each in arguments]
        with values[0].fake_mode:
            node.meta["val"] = target(*values, **options)
        return node
