"""Emits kernel IR from Python that has the shape of the kernel: its loops are `for`s, and its branches are `with`s."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusion.ir.dtypes import DataType
from fusion.ir.scalar import FALSE, TRUE, ZERO, Scalar, as_index, variable
from fusion.lowering.simt.kernel import Assign, Block, Declare, Effect, For, If, Statement, let, loops
from fusion.scheduler.schedule.buffers import LOCAL, Buffer, load
from fusion.scheduler.schedule.nest import ParallelType
from fusion.scheduler.tma import TensorMap


@dataclass
class _Scope:
    statements: list[Statement] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


class Builder:
    """Appends statements to the innermost open scope.

    A loop's Python body runs once, with a symbolic index. A loop of one iteration, and a branch on a constant, leave
    only their body. Names are made unique within their scopes.
    """

    def __init__(self) -> None:
        self._scopes = [_Scope()]

    @property
    def emitted(self) -> Block:
        """The statements of the outermost scope."""
        return tuple(self._scopes[0].statements)

    def emit(self, *statements: Statement) -> None:
        self._scopes[-1].statements += statements

    def call(
        self,
        function: str,
        *arguments: Buffer | Scalar | TensorMap | int,
        reads: Buffer | None = None,
        writes: Buffer | None = None,
    ) -> None:
        """Calls a function of the prelude. If it reads or writes global memory, `reads` or `writes` must say so."""
        given = tuple(as_index(x) if isinstance(x, int) else x for x in arguments)
        self.emit(Effect(function, given, reads=(reads,) if reads else (), writes=(writes,) if writes else ()))

    def assign(self, place: Scalar, value: Scalar) -> None:
        self.emit(Assign((place,), (value,)))

    def declare(self, name: str, dtype: DataType, size: int = 1) -> Buffer:
        """Registers, which start as zeros."""
        buffer = Buffer(self._claim(name), dtype, LOCAL, as_index(size))
        self.emit(Declare(buffer))
        return buffer

    def counter(self, name: str) -> Scalar:
        """An index in a register, which starts at zero and which `assign` can change."""
        return load(self.declare(name, DataType.Index), ZERO)

    def let(self, name: str, value: Scalar, extent: Scalar | int) -> Scalar:
        """Names an index, and promises that it lies in `range(extent)`."""
        index = variable(self._claim(name), extent)
        self.bind(index, value)
        return index

    def bind(self, index: Scalar, value: Scalar) -> None:
        """Gives its value to a variable that expressions already refer to."""
        self.emit(*let(index, value))

    def loop(self, name: str, extent: Scalar | int, *, unroll: int = 1) -> Iterator[Scalar]:
        index = self.fresh_index(name, extent)
        with self._within(lambda body: (For(index, ParallelType.serial, body, unroll),), index):
            yield index

    def unrolled(self, name: str, extent: Scalar | int) -> Iterator[Scalar]:
        index = self.fresh_index(name, extent)
        with self._within(lambda body: loops([index], body), index):
            yield index

    def vectorized(self, name: str, extent: int) -> Iterator[Scalar]:
        """An unrolled loop whose accesses to adjacent elements of memory become one vector access."""
        index = self.fresh_index(name, extent)
        with self._within(lambda body: loops([index], body, ParallelType.vectorize), index):
            yield index

    @contextmanager
    def when(self, test: Scalar, otherwise: Callable[[], object] | None = None) -> Iterator[None]:
        with self.captured(is_scope=test is not TRUE) as body:
            yield
        with self.captured(is_scope=test is not FALSE) as other:
            if otherwise and test is not TRUE:
                otherwise()
        if test.is_constant:
            self.emit(*(body if test is TRUE else other))
        elif body or other:
            self.emit(If(test, tuple(body), tuple(other)))

    @contextmanager
    def captured(self, *, is_scope: bool = True) -> Iterator[list[Statement]]:
        """Collects what is emitted into a list. Unless that will be a scope of its own, its names stay taken."""
        scope = _Scope() if is_scope else _Scope(names=self._scopes[-1].names)
        self._scopes.append(scope)
        yield scope.statements
        assert self._scopes.pop() is scope, "a loop of the program was left by break or return"

    def fresh_index(self, name: str, extent: Scalar | int) -> Scalar:
        """A variable for a loop that is about to start, which differs from those of the loops around it."""
        return variable(self._unused(name), extent)

    @contextmanager
    def _within(self, wrap: Callable[[Block], Block], *indices: Scalar) -> Iterator[None]:
        """Emits `wrap(body)`, which has a loop for each of the indices that takes more than one value."""
        names = {index.name for index in indices if index.variables}
        with self.captured(is_scope=bool(names)) as body:
            self._scopes[-1].names.update(names)
            yield
        self.emit(*(wrap(tuple(body)) if body and names else body))

    def _unused(self, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        return next(each for each in candidates if not any(each in scope.names for scope in self._scopes))

    def _claim(self, name: str) -> str:
        self._scopes[-1].names.add(name := self._unused(name))
        return name
