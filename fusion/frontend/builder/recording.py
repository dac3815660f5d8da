"""The state of one `with FusionDefinition()` block, the values that belong to it, and how ops reach it."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, ParamSpec, TypeVar

from fusion.backends.torch_internals import dynamo_is_watching, hidden_from_dynamo
from fusion.distributed.mesh import Mesh
from fusion.frontend.builder.literals import as_dim
from fusion.frontend.builder.statements import KINDS, Expr, Statement
from fusion.ir import Check, DataType, Graph, Output, Scalar, Tensor
from fusion.ir.graph import with_generator
from fusion.ir.limits import MAX_RANK, MAX_VALUES, expect_at_most
from fusion.ir.scalar import FALSE, TRUE, format_scalar
from fusion.ir.tensor import Operand
from fusion.scheduler.schedule.manual.tensors import ManualSchedule, Placement
from fusion.scheduler.schedule.manual.tuning import Tuning
from fusion.scheduler.schedule.nest import ScheduleError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Settings(NamedTuple):
    """The arguments of `FusionDefinition`."""

    backend: str | None = None
    batch_invariant: bool = False
    matmul: str = "auto"
    autotune: bool = False
    arch: str | None = None


class Recording:
    """The mutable state of a program that is being recorded.

    Each IR value refers to its operands, so the graph is implicit. This holds only its inputs, outputs and checks, the
    calls that made it, and its schedule.
    """

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or Settings()
        self.calls: list[Expr] = []
        """Each builder call so far, in order."""
        self.inputs: list[Val] = []
        self.unregistered: dict[Val, None] = {}
        """An ordered set of the values that have been declared, but not yet made inputs."""
        self.takes_vectors = False
        """True if `define_vector` was called, so that the arguments of `execute` may hold lists."""
        self.returned: list[TensorVal] = []
        self.written: dict[int, TensorVal] = {}
        """The output that is written in place into each input, by the input's position."""
        self.input_sizes: dict[Scalar, tuple[int, int]] = {}
        """The input and the dim that each size symbol stands for."""
        self.checks: dict[Scalar, Check] = {}
        """The conditions on sizes that each run must test."""
        self.call: str | None = None
        """The name of the builder call that is in progress, if there is one."""
        self.draws = itertools.count()
        """Numbers the random ops that draw from torch's generator."""
        self.schedule: ManualSchedule | None = None
        self.is_scheduled = False
        """True once the user has edited `schedule`, and not only looked at it."""
        self.tuning: Tuning | None = None
        """The automatic scheduler that the user has named instead of scheduling by hand."""
        self.meshes: dict[TensorVal, Mesh | None] = {}
        """The mesh of each tensor that has been given one, and None for any other whose loops have been asked for."""

    def manual(self) -> ManualSchedule:
        """The manual schedule. The first call creates it, for the graph as it stands at that time."""
        if self.schedule is None:
            self.schedule = ManualSchedule(self.graph())
        return self.schedule

    def manual_choice(self, graph: Graph, tuning: Tuning | None = None) -> ManualSchedule | Tuning:
        """What `manual_execute` follows: the named automatic scheduler if there is one, or else the manual schedule."""
        if (tuning := tuning or self.tuning) is None:
            return (self.schedule or ManualSchedule(graph)).finished(graph)
        if self.is_scheduled:
            raise ScheduleError("a program cannot have both a schedule made by hand and an automatic scheduler")
        return tuning

    def outputs(self) -> list[tuple[TensorVal, Output]]:
        """The returned values in order, then those that are only written in place.

        To return a value that is written into an input, or that input itself, is to return the input once written.
        """
        writes = {self.inputs[target]: Output(value._stored, target) for target, value in self.written.items()}
        by_value = {value: writes[self.inputs[target]] for target, value in reversed(self.written.items())}
        outputs = [(x, writes.get(x) or by_value.get(x) or Output(x._stored)) for x in self.returned]
        for target, value in self.written.items():
            if (value, write := writes[self.inputs[target]]) not in outputs:
                outputs.append((value, replace(write, returned=False)))
        return outputs

    def forwarded_scalars(self) -> dict[int, int]:
        """For each result that is a 0-d input, returned as it is, the position of that input."""

        def values(x: Val) -> tuple[Operand, ...]:
            return tuple(part._value for part in x._parts or [x])

        inputs = {values(x): position for position, x in enumerate(self.inputs) if position not in self.written}
        return {at: inputs[values(x)] for at, x in enumerate(self.returned) if not x.ndim and values(x) in inputs}

    def graph(self) -> Graph:
        """The IR graph of the program so far."""
        split = (handle._parts[1] for handle in self.inputs if handle._parts and handle._is_split)
        inputs = tuple(handle._stored for handle in (*self.inputs, *split))
        outputs = tuple(output for _, output in self.outputs())
        return with_generator(Graph(inputs, outputs, tuple(self.checks.values())))


class Val(Statement):
    """The handle of a value in one definition. A plain `Val` is a scalar."""

    _parts: tuple[Val, Val] | None = None
    """The real and imaginary parts of a complex value. Its `_value` is then that of the real part."""
    _is_split = False
    """True for a complex input that is passed by value, as two real arguments."""
    _size_of: tuple[TensorVal, int] | None = None
    """The tensor and the dim, if this is the result of `size`."""

    def __init__(self, value: Operand, recording: Recording | None = None) -> None:
        self._value = self._stored = value
        self._dtype = value.dtype
        self._recording = recording or current()

    def is_symbolic(self) -> bool:
        """True unless it is a constant."""
        return not all(isinstance(x._value, Scalar) and x._value.is_constant for x in self._parts or [self])

    def is_tensor(self) -> bool:
        return isinstance(self._value, Tensor)

    def definition(self) -> Expr | None:
        """The op that produced it, or None for an input or a constant."""
        return None if self._made_in is None or self._made_in.name.startswith("define_") else self._made_in

    def uses(self) -> list[Expr]:
        """The ops that take it as an argument."""
        return [call for call in self._recording.calls if call.result is not None and self in call.inputs()]

    def __repr__(self) -> str:
        return f"{self._dtype.name}({', '.join(str(x._value) for x in self._parts or [self])})"


class TensorVal(Val):
    """The shape and type of a tensor handle. Every instance is a `TensorView`, which adds scheduling and sharding."""

    _value: Tensor
    _stored: Tensor
    """The tensor as an input or an output holds it. That is `_value`, except for FP4 and complex types."""

    _scheduled_as: Placement | None = None
    """The tensor's placement in the manual schedule, once its loops have been asked for."""

    def __init__(
        self, value: Tensor, dtype: DataType | None = None, expanded: Iterable[int] = (), stored: Tensor | None = None
    ) -> None:
        expect_at_most(value.rank, MAX_RANK, "the tensor", "dims")
        super().__init__(value)
        self._stored = value if stored is None else stored
        # A tensor that reports Index is an Int in the IR.
        self._dtype = dtype or value.dtype
        self._expanded = frozenset(expanded)
        """The dims that were expanded from a size of 1, and so have a stride of 0."""
        self._made_by = self._recording.call
        """The name of the builder call that created it."""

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


CURRENT: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")
current = CURRENT.get


def recorded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes `function` a builder call: its errors and checks carry its name, and if it fails it leaves no trace.

    When one such call makes another, the name stays that of the outer one, which is the one the user wrote.
    """
    name = function.__name__.removeprefix("_")
    kind, is_method = KINDS.get(name, Expr), "." in function.__qualname__

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if dynamo_is_watching():
            return unwatched(*args, **kwargs)
        recording = current(None)
        if recording is None:
            raise RuntimeError(f"{name} was called outside a `with FusionDefinition()` block")
        if recording.call is not None:
            return function(*args, **kwargs)
        recording.call, known_checks = name, len(recording.checks)
        try:
            expect_at_most(len(recording.calls) + 1, MAX_VALUES, "the definition", "calls")
            result = function(*args, **kwargs)
            recording.calls.append(kind(name, args[is_method:], kwargs, result, *args[:is_method]))
            return result
        except (RuntimeError, TypeError) as error:
            while len(recording.checks) > known_checks:
                recording.checks.popitem()
            error.args = (f"{name}: {error}",)
            raise
        finally:
            recording.call = None

    unwatched = hidden_from_dynamo(call)
    return call


def require(condition: Scalar, message: str, *values: Scalar) -> None:
    """Raises now if `condition` is known to be false, or has each run test it if that is unknown.

    `values` fill the placeholders of `message`.
    """
    if condition is FALSE:
        raise RuntimeError(message.format(*values))
    if condition is not TRUE:
        recording = current()
        recording.checks.setdefault(condition, Check(condition, f"{recording.call}: {message}", values))
