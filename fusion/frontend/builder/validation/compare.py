"""`validate`: runs a program, and compares its results with given ones or with ATen's, op by op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusion.frontend.builder.execution.executors import Device, FusionExecutorCache
from fusion.frontend.builder.execution.options import as_device
from fusion.frontend.builder.validation.tolerances import allowance, coarsest_epsilon, perturbed, terms_added, widened
from fusion.ir import Graph, Output
from fusion.ir.binding import bind
from fusion.ir.graph import without_generator
from fusion.runtime import Executor
from fusion.runtime.aliasing import private_copy

_SAMPLES = 32
"""The most perturbed runs. Only a wrong result takes them all."""
_MARGIN = 2
"""The multiple of a perturbed run's deviation that an element may be off by."""


def validate(
    cache: FusionExecutorCache,
    run: Callable[[], list[torch.Tensor]],
    inputs: Sequence[Any],
    references: Sequence[torch.Tensor] | None,
    device: Device,
) -> list[torch.Tensor]:
    """Calls `run` and checks it. A mismatch raises `AssertionError` with `references`, else `RuntimeError`."""
    if cache._sharded.takes(inputs):
        return _validate_shards(cache, run, inputs, references)
    oracle = _Oracle(cache, inputs, device)
    results = run()
    if references is None:
        written = [output.target for output in oracle.outputs[len(results) :] if output.target is not None]
        names = [*_names(results), *(f"input {position}, once written," for position in written)]
        actual, expected = [*results, *(oracle.arguments[position] for position in written)], oracle.results
    else:
        _expect_one_each(results, references)
        names, actual, expected = _names(results), results, list(references)
    error = RuntimeError if references is None else AssertionError
    for number, (name, result, reference) in enumerate(zip(names, actual, expected, strict=True)):
        comparison = _Comparison(name, error, terms_added(oracle.outputs[number].value, oracle.sizes))
        comparison.check(result, reference, oracle.deviations(number, as_in_eager=references is not None))
    return results


def _validate_shards(
    cache: FusionExecutorCache,
    run: Callable[[], list[torch.Tensor]],
    inputs: Sequence[Any],
    references: Sequence[torch.Tensor] | None,
) -> list[torch.Tensor]:
    """Checks a sharded call. No rank can evaluate the whole graph, so there are no perturbed runs.

    Instead, each result gets the tolerance of the narrowest type that it is computed through.
    """
    if references is None:
        raise RuntimeError("no rank has the whole inputs, so validating a sharded call needs reference_outputs")
    results = run()
    _expect_one_each(results, references)
    sizes, values = cache._sharded.sizes(inputs), (output.value for output in cache._graph.outputs if output.returned)
    for name, x, result, reference in zip(_names(results), values, results, references, strict=True):
        comparison = _Comparison(name, AssertionError, terms_added(x, sizes), coarsest_epsilon(x), is_sharded=True)
        comparison.check(result, reference)
    return results


def _names(results: Sequence[torch.Tensor]) -> list[str]:
    return [f"output {position}" for position in range(len(results))]


def _expect_one_each(results: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> None:
    if len(results) != len(references):
        raise AssertionError(f"the definition has {len(results)} outputs, but {len(references)} references were given")


class _Oracle:
    """Evaluates a call in ATen, on request, with the inputs and the random state that there were before the call."""

    def __init__(self, cache: FusionExecutorCache, inputs: Sequence[Any], device: Device) -> None:
        graph, self._packing, self.arguments = cache._graph, cache._packing, cache._arguments(inputs)
        self.sizes = bind(without_generator(graph), self.arguments)
        written = list({output.target: output for output in graph.outputs if output.target is not None}.values())
        self.outputs = [*(output for output in graph.outputs if output.returned), *written]
        """What is returned, and then what is written in place."""
        self._returned = len(self.outputs) - len(written)
        self._graph = replace(graph, outputs=tuple(Output(output.value) for output in self.outputs))
        # Any input may share memory with one that is written.
        self._before = [private_copy(x) if written and isinstance(x, torch.Tensor) else x for x in self.arguments]
        self._device = as_device(device) or cache._executor.device_for(self.arguments)
        self._generator = _default_generator(self._device)
        self._state = self._generator.get_state()

    @functools.cached_property
    def results(self) -> list[torch.Tensor]:
        return self._evaluate(self._graph)

    def deviations(self, number: int, *, as_in_eager: bool) -> Iterator[torch.Tensor]:
        """How far each element of output `number` moves, in one run after another with random rounding errors."""
        for sample in range(_SAMPLES):
            moved = self._evaluate(perturbed(self._graph, self.sizes, sample, as_in_eager=as_in_eager))[number]
            yield (widened(moved) - widened(self.results[number])).abs().nan_to_num(0, 0)

    def _evaluate(self, graph: Graph) -> list[torch.Tensor]:
        state = self._generator.get_state()
        self._generator.set_state(self._state)
        try:
            results = Executor(graph, "aten").run(self._before, self._device)
        finally:
            self._generator.set_state(state)
        returned, written = results[: self._returned], results[self._returned :]
        return [*(self._packing.results(returned) if self._packing else returned), *written]


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@dataclass(frozen=True)
class _Comparison:
    """The comparison of one result with its reference. A mismatch raises `error`."""

    name: str
    error: type[Exception]
    terms: int
    """The most terms that are summed into one element."""
    epsilon: float = 0.0
    """The epsilon to judge by, if it is larger than that of the result's type."""
    is_sharded: bool = False

    def check(self, actual: torch.Tensor, expected: torch.Tensor, deviations: Iterable[torch.Tensor] = ()) -> None:
        """Integers must be equal. Floats must be within their allowance, plus a multiple of some deviation."""
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            types = [f"{x.dtype}{list(x.shape)}" for x in (actual, expected)]
            raise self.error(f"{self.name} is {types[0]}, but the reference is {types[1]}")
        actual, expected = actual.detach(), expected.detach().to(actual.device)
        if actual.dtype is torch.float4_e2m1fn_x2:
            actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
        got, wanted = widened(actual), widened(expected)
        is_wrong = got != wanted
        if actual.is_floating_point() or actual.is_complex():
            epsilon = max(self.epsilon, torch.finfo(actual.dtype).eps)
            allowed = allowance(expected, self.terms, epsilon, is_sharded=self.is_sharded)
            excess, remaining = (got - wanted).abs() - allowed, iter(deviations)
            is_wrong &= ~((got.isnan() & wanted.isnan()) | (excess <= 0))
            while is_wrong.any() and (deviation := next(remaining, None)) is not None:
                is_wrong &= ~(excess <= _MARGIN * deviation)
        if is_wrong.any():
            first = tuple(is_wrong.nonzero()[0].tolist())
            raise self.error(
                f"{self.name} differs from the reference in {is_wrong.sum()} of {is_wrong.numel()} elements: "
                f"at {list(first)} it is {got[first].item()}, but the reference is {wanted[first].item()}"
            )
