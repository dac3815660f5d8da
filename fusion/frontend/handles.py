"""What builder calls take and return."""

from __future__ import annotations

from collections.abc import Iterable

from fusion.frontend.literals import as_dim
from fusion.frontend.multidevice.handles import Shardable
from fusion.frontend.recording import Recording, current
from fusion.frontend.statements import Expr, Statement
from fusion.ir import DataType, Scalar, Tensor
from fusion.ir.limits import MAX_RANK, expect_at_most
from fusion.ir.printer import format_scalar
from fusion.ir.tensor import Operand


class Val(Statement):
    """A value of one definition. A plain `Val` is a scalar."""

    _parts: tuple[Val, Val] | None = None
    """If it is complex, its real and imaginary parts. Its value is then that of the first."""
    _is_split = False
    """Whether it is a complex input that is passed by value, as two."""
    _size_of: tuple[TensorView, int] | None = None

    def __init__(self, value: Operand, recording: Recording | None = None) -> None:
        self._value = self._stored = value
        self._dtype = value.dtype
        self._recording = recording or current()

    def is_symbolic(self) -> bool:
        """Whether it holds no literal."""
        return not all(isinstance(x._value, Scalar) and x._value.is_constant for x in self._parts or [self])

    def is_tensor(self) -> bool:
        return isinstance(self._value, Tensor)

    def definition(self) -> Expr | None:
        """The op that made it."""
        return None if self._made_in is None or self._made_in.name.startswith("define_") else self._made_in

    def uses(self) -> list[Expr]:
        """The ops that take it."""
        return [call for call in self._recording.calls if call.result is not None and self in call.inputs()]

    def __repr__(self) -> str:
        return f"{self._dtype.name}({', '.join(str(x._value) for x in self._parts or [self])})"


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
