"""A contest: the few candidates that compete for one piece of work, in one class of its sizes."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import torch

from fusion.backends.code import KernelCode
from fusion.backends.interface import CodegenTarget, Jit
from fusion.ir.dtypes import Kind
from fusion.ir.evaluate import Evaluator
from fusion.runtime.autotuning import verdicts
from fusion.runtime.autotuning.cublas import library_contender
from fusion.runtime.autotuning.eligibility import tensors_of
from fusion.runtime.autotuning.racing import Timing, Unmeasurable, race
from fusion.runtime.autotuning.scratch import Scratch
from fusion.runtime.fingerprints import digest
from fusion.runtime.invariants import ends_of_octaves, octave
from fusion.runtime.kernels import Lowered, compile_all, kernels_for, kernels_with, scheduler_of
from fusion.runtime.plan_builder import map_layouts
from fusion.scheduler.target import Work, unique

MOST_CANDIDATES = 6
"""The number of a scheduler's candidates that compete, with its own choice."""
DEFAULT = "the default"
_ARGUMENTS: dict[Kind, Any] = {Kind.FLOAT: 0.5, Kind.INTEGER: 1}
"""What stands for a kernel's scalar argument of each kind. A flag is True."""

Candidate: TypeAlias = tuple[Lowered, ...]
"""All the kernels that do the work under one set of parameters."""


class Contest:
    """Work that is timed at `sizes`, with the candidates that its scheduler lists for the sizes `chosen_for`.

    Its verdict serves all the sizes that lie in the same octaves, and for which the scheduler lists the same.
    """

    def __init__(
        self, work: Work, sizes: Evaluator, chosen_for: Evaluator, target: CodegenTarget, device: torch.device
    ) -> None:
        self._work, self._sizes, self._chosen_for, self._target, self._device = work, sizes, chosen_for, target, device
        self._top, self._tensors = ends_of_octaves(sizes)[1], tensors_of(work)
        self.scheduler = scheduler_of(work, target).NAME
        self.nbytes: int = sum(sizes(each.size) * each.dtype.itemsize for each in self._tensors)
        self._unbuilt: dict[str, Exception] = {}
        self.library = library_contender(work, sizes)

    @functools.cached_property
    def challengers(self) -> dict[str, Hashable]:
        """The parameters other than the scheduler's choice, by the names that they race under."""
        listed = scheduler_of(self._work, self._target).candidates(self._work, self._chosen_for, self._target)
        return {repr(each): each for each in itertools.islice(unique(listed), 1, MOST_CANDIDATES)}

    @functools.cached_property
    def default(self) -> Candidate:
        return tuple(kernels_for(self._work, self._chosen_for, self._target))

    @property
    def key(self) -> str:
        """The name of its verdict. It is not cached, as the number of a CPU's threads may change."""
        return verdicts.key_of(self._device, self._identity)

    @functools.cached_property
    def _identity(self) -> str:
        """The default's source and the sizes stand for the work, so that all formulas with those share one race.

        A static extent is no symbol, and may show only in the grid and in the sizes of the tensors.
        """
        octaves = sorted((x.name, top) for x, top in self._top.symbols().items())
        grids = [octave(blocks) for kernel in self.default for blocks in self._top.all(kernel.signature.grid)]
        sizes = repr((octaves, grids, sorted((each.name, octave(self._top(each.size))) for each in self._tensors)))
        sources = (code.source for code in self._codes(self.default))
        return digest(repr(self._target.device), sizes, *self.challengers, *sources)

    @functools.cached_property
    def candidates(self) -> dict[str, Candidate]:
        """The default, and each challenger that fits the device and has kernels of its own."""
        distinct = {self._codes(self.default): (DEFAULT, self.default)}
        for name, params in self.challengers.items():
            try:
                candidate = tuple(kernels_with(self._work, params, self._chosen_for, self._target))
                if all(map(self._fits, candidate)):
                    distinct.setdefault(self._codes(candidate), (name, candidate))
            except Exception as error:
                self._unbuilt[name] = error
        return dict(distinct.values())

    @property
    def codes(self) -> list[KernelCode]:
        return [code for each in self.candidates.values() for code in self._codes(each)]

    def run(self, jit: Jit) -> dict[str, Timing | Exception]:
        """Races the candidates and the library. One that cannot be built or launched gets its error."""
        contenders = {name: self._contender(each, jit) for name, each in self.candidates.items()}
        contenders |= {verdicts.LIBRARY: self.library} if self.library else {}
        allocate = functools.partial(Scratch, self._tensors, self._sizes, self._device)
        outcomes = race(contenders, allocate, self.nbytes, self._device)
        if isinstance(error := outcomes[DEFAULT], Exception):
            raise Unmeasurable(f"its default failed: {error}")
        return outcomes | self._unbuilt

    def _codes(self, candidate: Candidate) -> tuple[KernelCode, ...]:
        return tuple(kernel.code(self._sizes) for kernel in candidate)

    def _fits(self, kernel: Lowered) -> bool:
        signature, device = kernel.signature, self._target.device
        has_room = signature.shared_bytes <= device.shared_bytes
        return has_room and all(map(operator.le, self._top.all(signature.grid), device.max_grid))

    def _contender(self, candidate: Candidate, jit: Jit) -> Callable[[Scratch], None]:
        @functools.cache
        def launches(scratch: Scratch) -> list[Callable[[], None]]:
            return [self._launch(kernel, jit, scratch) for kernel in candidate]

        def run(scratch: Scratch) -> None:
            for launch in launches(scratch):
                launch()

        return run

    def _launch(self, kernel: Lowered, jit: Jit, scratch: Scratch) -> Callable[[], None]:
        signature, sizes, code = kernel.signature, self._sizes, kernel.code(self._sizes)
        x, y, z = sizes.all(signature.grid)
        loaded = compile_all(jit, [code])[code].loaded
        launch = loaded.prepare((x, y, z), sizes.all(signature.sizes), map_layouts(signature, sizes))
        values = [_ARGUMENTS.get(each.dtype.kind, True) for each in signature.values]
        return functools.partial(launch, [scratch[each] for each in signature.tensors], values)


def compile_contests(contests: Sequence[Contest], jit: Jit) -> None:
    """Compiles each contest's kernels while the next one's are lowered. A failure is left for the race to meet."""
    with ThreadPoolExecutor(os.cpu_count(), "fusion-compile") as pool:
        for code in unique(code for each in contests for code in each.codes):
            pool.submit(compile_all, jit, [code])
