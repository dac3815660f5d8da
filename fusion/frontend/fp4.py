"""FP4 tensors. A handle's value has the same numbers as E4M3, and only inputs and outputs are pairs in Bytes.

The pairs lie along the dim that is innermost in memory, which is half as long in torch as in the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion import runtime
from fusion.frontend.handles import TensorView
from fusion.frontend.recording import Recording, require
from fusion.ir import DataType, Tensor, formats
from fusion.ir.arithmetic import apply
from fusion.ir.graph import topological
from fusion.ir.layout import Layouts
from fusion.ir.primitives import copy, permute
from fusion.ir.scalar import ZERO

FP4 = DataType.Float4_e2m1fn


def unpacked(pairs: Tensor, order: Sequence[int], expanded: Sequence[int] = ()) -> TensorView:
    """The handle for Bytes that lie in memory in this order."""
    values = _in_order(lambda x: formats.unpack_e2m1(x, -1, DataType.Float8_e4m3fn), pairs, order)
    return TensorView(values, FP4, expanded, stored=pairs)


def packed(x: TensorView, order: Sequence[int] | None = None) -> TensorView:
    """`x`, ready to be stored. By default it has the memory order of the inputs that it comes from."""
    if order is None and x._stored is not x._value:
        return x
    if not x.ndim:
        raise RuntimeError("a 0-d tensor cannot be stored as FP4, which has two elements to a byte")
    order = order or Layouts(topological([x._value])).order(x._value)
    length = x._value.shape[order[-1]]
    require(apply("eq", length % 2, ZERO), f"dim {order[-1]} has the odd size {{0}}, but it holds FP4 pairs", length)
    pairs = _in_order(lambda values: formats.pack_e2m1(values, -1), x._value, order)
    return TensorView(x._value, FP4, stored=copy(pairs, order))


def _in_order(function: Callable[[Tensor], Tensor], x: Tensor, order: Sequence[int]) -> Tensor:
    """Applies a function of row-major tensors."""
    return permute(function(permute(x, order)), [order.index(dim) for dim in range(x.rank)])


class PackingExecutor(runtime.Executor):
    """Runs a definition that takes or returns FP4, on views of those tensors as bytes."""

    def __init__(self, recording: Recording, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._takes = {position for position, x in enumerate(recording.inputs) if x._dtype is FP4}
        self._returns = [x._dtype is FP4 for x in recording.returned]

    @staticmethod
    def is_needed(recording: Recording) -> bool:
        return any(x._dtype is FP4 for x in (*recording.inputs, *recording.returned))

    def run(self, arguments: Sequence[Any], device: torch.device | None = None) -> list[torch.Tensor]:
        results = super().run(self._as_bytes(arguments), device)
        return [x.view(FP4.torch_dtype) if is_fp4 else x for x, is_fp4 in zip(results, self._returns, strict=True)]

    def explain(
        self, arguments: Sequence[Any], device: torch.device | None = None, backend: str | None = None
    ) -> runtime.Report:
        return super().explain(self._as_bytes(arguments), device, backend)

    def _as_bytes(self, arguments: Sequence[Any]) -> list[Any]:
        def view(position: int, x: Any) -> Any:
            if position not in self._takes or not isinstance(x, torch.Tensor):
                return x
            if x.dtype != FP4.torch_dtype:
                raise RuntimeError(f"input {position} has dtype {x.dtype}, but {FP4.torch_dtype} was declared")
            return x.view(torch.uint8)

        return [view(*each) for each in enumerate(arguments)]
