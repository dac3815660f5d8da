"""Makes every check on data that eager makes, even where the checked result is used in part or not at all.

A kernel checks an index or an `Assert` as it computes an element, at no cost in memory traffic. Where that is not
enough, the check also becomes a value of its own: a reduction of its condition, which the graph must compute.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any

import torch

from fusion.backends.registry import backend_for
from fusion.frontend.dynamo.ops.checks import CpuAssert, is_position
from fusion.frontend.dynamo.tracing.unused import INDEXING
from fusion.ir import Tensor, index, primitives
from fusion.ir.graph import rebuild, topological
from fusion.ir.passes.checks import is_check
from fusion.ir.scalar import ONE, TRUE, ZERO
from fusion.ir.tensor import Assert, Broadcast, Gather, Input, Iota, Pad, Pointwise, Scatter, Slice


class Checks:
    """The checks on data of one graph. A backward graph repeats those of its forward graph, so it adds none."""

    def __init__(self, device: torch.device, backend: str | None, *, writes_inputs: bool, is_backward: bool) -> None:
        self._is_backward = is_backward
        self._follows_cuda_eager = device.type == "cuda" or backend_for(backend, device).launches_on_gpu
        self._follows_cpu_eager = follows_cpu_eager(device, backend) and not is_backward
        self.precede_writes = self._follows_cpu_eager and writes_inputs
        """Whether all checks must have passed before an input is written."""
        self._inline: list[Tensor] = []
        self._made: set[Hashable] = set()

    def separate(self, op: Any, value: Any, known: Container[Tensor]) -> tuple[Any, list[Tensor]]:
        """Splits an op's result into the value and the checks that must stand alone. `known` values came before the op.

        On a CPU every `Assert` stands alone, as a loop that can end early cannot use SIMD lanes. An op that has a list
        of results keeps its checks in place, and its first result makes them all.
        """
        if isinstance(value, list):
            return value, self._of_first_result(value, known) if op.overloadpacket in INDEXING else []
        alone: list[Tensor] = []
        if self._follows_cuda_eager:
            value, _ = _take_asserts(value, known, CpuAssert)
        elif self._follows_cpu_eager:
            value, alone = _take_asserts(value, known, Assert)
        kinds = Assert | Gather | Scatter if op.overloadpacket in INDEXING else Assert
        checks = [x for x in topological([value], known) if x not in known and isinstance(x, kinds) and is_check(x)]
        (alone if self.precede_writes else self._inline).extend(checks)
        return value, [made for each in alone for made in self._standalone(each)]

    def _of_first_result(self, results: list[Tensor], known: Container[Tensor]) -> list[Tensor]:
        checks = [x for x in topological(results[:1], known) if x not in known and is_check(x)]
        if self.precede_writes:
            return [made for each in checks for made in self._standalone(each)]
        self._inline += checks
        return []

    def of_body(self, results: Iterable[Tensor], known: Container[Tensor]) -> list[Tensor]:
        """The checks that stand alone for one of fusion's own custom ops, whose kernels make all of theirs."""
        added = (x for x in topological(results, known) if x not in known) if self.precede_writes else ()
        return [made for each in filter(is_check, added) for made in self._standalone(each)]

    def missed(self, stored: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each check that computing the `stored` values might not make in full, and its form that stands alone."""
        if self._inline and not self._is_backward:
            whole = _wholly_computed(stored)
            yield from ((x, made) for x in self._inline if x not in whole for made in self._standalone(x))

    def _standalone(self, check: Tensor) -> Iterator[Tensor]:
        """A 0-d value that makes the whole check and nothing else of its op. There is none if one exists already."""
        if isinstance(check, Gather | Scatter):
            subject, extent = _without_repeats(check.tensors[1]), check.source.shape[check.dim]
            key: Hashable = subject, extent
            condition = is_position(subject, extent)
            message = "an index is out of range" + (f" for a dim of size {extent.value}" if extent.is_constant else "")
        else:
            assert isinstance(check, Assert)
            key, condition, message = check, check.source, check.message
        if ZERO not in condition.shape and key not in self._made:
            self._made.add(key)
            holds = primitives.reduce("min", condition, range(condition.rank)) if condition.rank else condition
            yield primitives.require(holds, holds, message)


def follows_cpu_eager(device: torch.device, backend: str | None) -> bool:
    """True if results and errors are those of eager on a CPU. Some back ends treat CPU tensors as a GPU's."""
    return device.type == "cpu" and backend_for(backend, device).follows_cpu_eager


def after_checks() -> None:
    """A call that does nothing, so that what follows it is in another region than the checks before it."""


def _take_asserts(value: Tensor, known: Container[Tensor], kind: type[Assert]) -> tuple[Tensor, list[Tensor]]:
    """`value` without the checks of one kind that were added since the `known` values, and those checks."""
    taken: list[Tensor] = []

    def take(original: Tensor, x: Tensor) -> Tensor:
        if not isinstance(x, kind):
            return x
        taken.append(x)
        return x.tensors[1]

    return rebuild([value], take, known)[value], taken


def _without_repeats(x: Tensor) -> Tensor:
    return x.source if isinstance(x, Broadcast) and ZERO not in x.shape else x


def _wholly_computed(stored: Iterable[Tensor]) -> set[Tensor]:
    """The values of which kernels are sure to compute every element, as they compute the `stored` ones."""
    whole = set(stored)
    nodes, varying = list(topological(whole)), set[Tensor]()
    for x in nodes:
        is_positional = isinstance(x, Iota | Pad) and x.numel is not ONE
        if isinstance(x, Input) or is_positional or not varying.isdisjoint(x.tensors):
            varying.add(x)
    for x in reversed(nodes):
        if x in whole and ZERO not in x.shape:
            whole.update(_wholly_read(x, varying))
    return whole


def _wholly_read(x: Tensor, varying: Container[Tensor]) -> Iterator[Tensor]:
    """The operands of which computing all of `x` reads every element."""
    match x:
        case Gather():
            yield x.tensors[1]
        case Slice() if x.shape != x.source.shape:
            return
        case Pad() if _may_crop(x):
            return
        case Pointwise(op="where") if not isinstance(x, Assert) and x.operands[0] not in varying:
            return  # A condition that is the same everywhere is decided as the kernel is built.
        case _:
            yield from x.tensors


def _may_crop(x: Pad) -> bool:
    dims = zip(x.scalars[1:], x.source.shape, x.shape, strict=True)
    return any(
        index.less(-1, width) is not TRUE for before, inner, outer in dims for width in (before, outer - inner - before)
    )
