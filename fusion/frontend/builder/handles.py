"""What builder calls take and return."""

from __future__ import annotations

from collections.abc import Iterable

from fusion.frontend.builder.literals import as_dim
from fusion.frontend.builder.multidevice.handles import Shardable
from fusion.frontend.builder.values import Val
from fusion.ir import DataType, Tensor
from fusion.ir.limits import MAX_RANK, expect_at_most
from fusion.ir.printer import format_scalar

__all__ = ["TensorView", "Val"]


class TensorView(Shardable, Val):
    """A tensor of one definition."""

    _value: Tensor
    _stored: Tensor
    """What it is as an input or an output. That is its value, but for FP4 and complex types."""

    def __init__(
        self, value: Tensor, dtype: DataType | None = None, expanded: Iterable[int] = (), stored: Tensor | None = None
    ) -> None:
        expect_at_most(value.rank, MAX_RANK, "the tensor", "dims")
        super().__init__(value)
        self._stored = stored or value
        # A tensor that reports Index is an Int in the IR.
        self._dtype = dtype or value.dtype
        self._expanded = frozenset(expanded)
        self._made_by = self._recording.call

    @property
    def ndim(self) -> int:
        return self._value.rank

    def size(self, dim: int) -> Val:
        dim = as_dim(dim, self.ndim)
        size = Val(self._value.shape[dim], self._recording)
        size._size_of = self, dim
        return size

    def shape(self) -> list[Val]:
        return [self.size(dim) for dim in range(self.ndim)]

    def dtype(self) -> DataType:
        return self._dtype

    def __repr__(self) -> str:
        return f"{self._dtype.name}[{', '.join(map(format_scalar, self._value.shape))}]"
