"""What builder calls take and return."""

from __future__ import annotations

from collections.abc import Iterable

from fusion.frontend.literals import as_dim
from fusion.frontend.recording import Recording, current
from fusion.frontend.scheduling import Schedulable
from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.printer import format_scalar
from fusion.ir.tensor import Operand


class Statement:
    """The root of the handle classes."""


class Val(Statement):
    """A value of one definition. A plain `Val` is a scalar."""

    def __init__(self, value: Operand, recording: Recording | None = None) -> None:
        self._value = self._stored = value
        self._dtype = value.dtype
        self._recording = recording or current()

    def is_symbolic(self) -> bool:
        """Whether it holds no literal."""
        return not (isinstance(self._value, Scalar) and self._value.is_constant)

    def is_tensor(self) -> bool:
        return isinstance(self._value, Tensor)

    def __repr__(self) -> str:
        return f"{self._dtype.name}({self._value})"


class TensorView(Schedulable, Val):
    """A tensor of one definition."""

    _value: Tensor
    _stored: Tensor
    """What it is as an input or an output. That is its value, but for FP4."""

    def __init__(
        self, value: Tensor, dtype: DataType | None = None, expanded: Iterable[int] = (), stored: Tensor | None = None
    ) -> None:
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
        return Val(self._value.shape[as_dim(dim, self.ndim)], self._recording)

    def shape(self) -> list[Val]:
        return [Val(extent, self._recording) for extent in self._value.shape]

    def dtype(self) -> DataType:
        return self._dtype

    def __repr__(self) -> str:
        return f"{self._dtype.name}[{', '.join(map(format_scalar, self._value.shape))}]"
