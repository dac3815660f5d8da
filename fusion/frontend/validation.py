"""`validate`: runs a program, and compares its results with given ones or with ATen's, op by op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion.frontend.executors import Device, FusionExecutorCache
from fusion.frontend.options import as_device
from fusion.ir import Graph, Tensor
from fusion.ir.binding import bind
from fusion.ir.evaluate import Evaluator
from fusion.ir.generator import without_generator
from fusion.ir.routines import Routine
from fusion.ir.tensor import Call, Matmul, Reduce, Scan
from fusion.runtime import Executor
from fusion.runtime.aliasing import private_copy

_NARROW_ROUNDINGS = 2
_WIDE_TOLERANCE = 2e-6
_NARROW_TOLERANCE = 2**-7
"""nvFuser allows a Half this much too, as a reference may round after each op."""


def validate(
    cache: FusionExecutorCache,
    run: Callable[[], list[torch.Tensor]],
    inputs: Sequence[Any],
    references: Sequence[torch.Tensor] | None,
    device: Device,
) -> list[torch.Tensor]:
    """A mismatch is an `AssertionError` if `references` were given, and otherwise a `RuntimeError`."""
    graph, is_sharded = cache._graph, cache._sharded.takes(inputs)
    if is_sharded and references is None:
        raise RuntimeError("no rank has the whole inputs, so validating a sharded call needs reference_outputs")
    arguments = () if is_sharded else cache._arguments(inputs)
    sizes = cache._sharded.sizes(inputs) if is_sharded else bind(without_generator(graph), arguments)
    terms = _terms_added(graph, sizes)
    if references is not None:
        results = run()
        if len(results) != len(references):
            raise AssertionError(
                f"the definition has {len(results)} outputs, but {len(references)} references were given"
            )
        for position, pair in enumerate(zip(results, references)):
            _compare(f"output {position}", *pair, terms, AssertionError)
        return results

    targets = [output.target for output in graph.outputs if output.target is not None]
    copies = [private_copy(x) if position in targets else x for position, x in enumerate(arguments)]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    with torch.random.fork_rng(gpus):  # So that both runs draw the same numbers.
        expected = [x.clone() for x in Executor(graph, "aten").run(copies, as_device(device) or _device(cache, inputs))]
    results = run()
    for position, pair in enumerate(zip(results, cache._packing.results(expected) if cache._packing else expected)):
        _compare(f"output {position}", *pair, terms, RuntimeError)
    for position in targets:
        _compare(f"input {position}, once written,", arguments[position], copies[position], terms, RuntimeError)
    return results


def _device(cache: FusionExecutorCache, inputs: Sequence[Any]) -> torch.device:
    return cache._executor.device_for(cache._arguments(inputs))


def _terms_added(graph: Graph, sizes: Evaluator) -> int:
    """The most terms that go into one element, along any path of sums and products."""
    terms: dict[Tensor, int] = {}
    for x in graph.nodes:
        own = 0
        if isinstance(x, Reduce):
            own = math.prod(sizes(x.source.shape[dim]) for dim in x.dims)
        elif isinstance(x, Scan | Call | Matmul | Routine) and x.source.rank:
            own = sizes(x.source.shape[x.dim if isinstance(x, Scan) else -1])
        terms[x] = own + max((terms[operand] for operand in x.tensors), default=0)
    return max(terms.values())


def _compare(name: str, actual: torch.Tensor, expected: torch.Tensor, terms: int, error: type[Exception]) -> None:
    """Integers must be equal. The error allowed in floats grows with the root of the number of terms."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        got, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        raise error(f"{name} is {got}, but the reference is {wanted}")
    expected, rtol, atol = expected.to(actual.device), 0.0, 0.0
    if actual.dtype is torch.float4_e2m1fn_x2:
        actual, expected = actual.view(torch.uint8), expected.view(torch.uint8)
    elif actual.is_floating_point() or actual.is_complex():
        eps, summed = torch.finfo(actual.dtype).eps, _WIDE_TOLERANCE * math.sqrt(terms + 1)
        rtol, atol = max(summed, _NARROW_ROUNDINGS * eps), max(summed, eps / 2)
        if actual.itemsize < 4:
            actual, expected = actual.float(), expected.float()
            rtol, atol = max(rtol, _NARROW_TOLERANCE), max(atol, _NARROW_TOLERANCE / 2)
    try:
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as mismatch:
        raise error(f"{name} differs from the reference. {mismatch}") from None
