"""`Val`: the handle of a scalar, and what all handles have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fusion.frontend.builder.recording import Recording, current
from fusion.frontend.builder.statements import Expr, Statement
from fusion.ir import Scalar, Tensor
from fusion.ir.tensor import Operand

if TYPE_CHECKING:
    from fusion.frontend.builder.handles import TensorView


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
