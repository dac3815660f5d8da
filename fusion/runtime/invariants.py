"""Says for which other sizes a plan holds, so that a new dynamic size needs neither planning nor a new launcher."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusion.ir.evaluate import Evaluator
from fusion.ir.passes.specialize import Specialization
from fusion.ir.scalar import Scalar
from fusion.scheduler.access import next_power_of_two, size_class_of


class Invariant(NamedTuple):
    """A function of sizes that the compiler has relied on. A plan holds only where it has the value that it had."""

    function: Callable[..., Hashable]
    operands: tuple[Scalar | int, ...]


@dataclass(frozen=True)
class SizeRange:
    """The sizes for which a plan holds."""

    definitions: Mapping[Scalar, Scalar]
    """The symbols that specialising made, each in terms of earlier ones and of the declared graph's."""
    invariants: tuple[Invariant, ...]
    fixed: tuple[Scalar, ...]
    """The sizes that must not change at all, as a kernel's 32-bit indices are close to overflowing."""


def size_range(specialization: Specialization, of_kernels: Sequence[Invariant], fixed: Sequence[Scalar]) -> SizeRange:
    """The sizes that are in the class of a call, and that keep the invariants of its kernels."""
    invariants = dict.fromkeys([*_of_class(specialization), *of_kernels])
    varying = (each for each in invariants if any(isinstance(x, Scalar) and not x.is_constant for x in each.operands))
    return SizeRange(specialization.definitions, tuple(varying), tuple(fixed))


def _of_class(specialization: Specialization) -> Iterator[Invariant]:
    for made, divisor in specialization.divisors.items():
        yield Invariant(min, (made, 2))
        if divisor > 1:
            yield Invariant(math.gcd, (made, divisor))
    yield from (Invariant(int, (given - assumed,)) for given, assumed in specialization.equalities())
    yield from (Invariant(bool, (check.condition,)) for check in specialization.declared.checks)
    yield from (Invariant(int.bit_length, (length,)) for length in specialization.searched_lengths())


def octave(size: int) -> int:
    """The least power of two that is no less than a positive size. Any other size is an octave by itself."""
    return next_power_of_two(size) if size > 0 else size


def ends_of_octaves(sizes: Evaluator) -> tuple[Evaluator, Evaluator]:
    """The least and the greatest sizes that lie in the same octaves as these."""
    tops = {x: octave(int(value)) for x, value in sizes.symbols().items()}  # type: ignore[arg-type]
    return Evaluator({x: min(top // 2 + 1, top) for x, top in tops.items()}), Evaluator(tops)


class WatchedSizes(Evaluator):
    """Notes the sizes that a scheduler asks for. Its kernels serve the whole size class of each."""

    def __init__(self, sizes: Evaluator) -> None:
        super().__init__(sizes.symbols())
        self.invariants: list[Invariant] = []

    def __call__(self, root: Scalar) -> Any:
        self.invariants.append(Invariant(size_class_of, (root,)))
        return super().__call__(root)
