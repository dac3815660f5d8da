"""Runs a call. Its arguments are checked once for each signature, and later calls only look up their runner."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fusion.backends.cuda.archs import DEFAULT
from fusion.gemm.checks import TMA_BYTES
from fusion.gemm.settings import BACKEND, LIMITS
from fusion.ir import Graph
from fusion.runtime import ALWAYS_GENERATED, Executor, Fallback, Report
from fusion.runtime.caches import Bounded


class Runner(Protocol):
    """What runs a call whose arguments have been checked. An `Executor` is one."""

    def run(self, tensors: Sequence[Tensor], /) -> object: ...

    def explain(self, tensors: Sequence[Tensor], /) -> Report: ...


Prepare: TypeAlias = Callable[..., Runner]
"""Checks a call's options and then its arguments, and returns its runner. It must keep none of the tensors."""

_checked: Bounded[Hashable, Runner] = Bounded(4096)
_adding = threading.Lock()
_REPORTS: ContextVar[list[Report] | None] = ContextVar("reports", default=None)
_PREPARED: ContextVar[list[tuple[Runner, list[Tensor]]] | None] = ContextVar("prepared", default=None)


def call(prepare: Prepare, options: tuple[Hashable, ...], arguments: tuple[Tensor | tuple[Tensor, ...], ...]) -> object:
    """Runs a call and returns its result, or None under `explain`. The runner gets a pair as two separate tensors."""
    tensors: list[Tensor] = []
    nesting: tuple[int, ...] = ()
    for x in arguments:
        if isinstance(x, (tuple, list)):
            nesting += (len(tensors), len(x))
            tensors += x
        else:
            tensors.append(x)
    if (prepared := _PREPARED.get()) is not None:
        prepared.append((prepare(*options, *arguments), tensors))
        return None
    try:
        runner = _checked[_signature(prepare, options, nesting, tensors)]
    except (AttributeError, KeyError, RuntimeError, TypeError):
        runner = None  # The call is new or bad, and `prepare` will say which.
    if runner is None:
        runner = prepare(*map(_with_python_ints, options), *arguments)
        with _adding:
            _checked.put(_signature(prepare, options, nesting, tensors), runner)
    if (reports := _REPORTS.get()) is None:
        return runner.run(tensors)
    reports.append(runner.explain(tensors))
    return None


def _signature(prepare: Prepare, options: Hashable, nesting: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    layouts = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % TMA_BYTES) for x in tensors]
    return prepare, options, nesting, BACKEND.get(), DEFAULT.arch, *LIMITS.snapshot(), *layouts


def frozen(option: object) -> Hashable:
    """A hashable form of an option that the caller may give as a list."""
    return tuple(option) if isinstance(option, list) else option


def _with_python_ints(option: Hashable) -> Hashable:
    """The option with NumPy's integers as Python's, since DeepGEMM's bindings take either."""
    if type(option) is tuple:
        return tuple(map(_with_python_ints, option))
    return int(option) if isinstance(option, np.integer) else option


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> Report:
    """Checks and compiles a call of a `fusion.gemm` function, and returns its report. It writes nothing."""
    reports: list[Report] = []
    token = _REPORTS.set(reports)
    try:
        function(*args, **kwargs)
    finally:
        _REPORTS.reset(token)
    if len(reports) != 1:
        raise RuntimeError(f"explain needs one call of a fusion.gemm function, but {function} made {len(reports)}")
    return reports[0]


def prepared_by(function: Callable[[], object]) -> list[tuple[Runner, list[Tensor]]]:
    """The runner and the tensors of each call that `function` makes. Nothing runs, so the tensors may be fake."""
    prepared: list[tuple[Runner, list[Tensor]]] = []
    token = _PREPARED.set(prepared)
    try:
        function()
    finally:
        _PREPARED.reset(token)
    return prepared


def compiled(build: Callable[..., Graph], *parameters: Hashable) -> Executor:
    """The executor of the graph `build(*parameters)`, for the current back end and settings."""
    return _executor(build, parameters, BACKEND.get(), DEFAULT.arch, LIMITS.num_sms, LIMITS.batch_invariant)


@functools.lru_cache(maxsize=512)
def _executor(
    build: Callable[..., Graph],
    parameters: tuple[Hashable, ...],
    backend: str | None,
    arch: str | None,
    sms: int,
    batch_invariant: bool,
) -> Executor:
    graph = build(*parameters)
    return Executor(
        graph,
        backend,
        arch=arch,
        batch_invariant=batch_invariant,
        fixes_lengths=False,
        matmul=ALWAYS_GENERATED,
        sm_count=sms or None,
    )


@dataclass(frozen=True)
class OnViews:
    """Runs another runner on views of the call's tensors."""

    runner: Runner
    views: Callable[..., Sequence[Tensor]]

    def run(self, tensors: Sequence[Tensor]) -> None:
        self.runner.run(self.views(*tensors))

    def explain(self, tensors: Sequence[Tensor]) -> Report:
        return self.runner.explain(self.views(*tensors))


@dataclass(frozen=True)
class InTorch:
    """Runs a call as a plain torch function. `fallbacks` say why, for `explain`."""

    function: Callable[..., object]
    fallbacks: tuple[Fallback, ...] = ()

    def run(self, tensors: Sequence[Tensor]) -> None:
        with torch.no_grad():
            self.function(*tensors)

    def explain(self, tensors: Sequence[Tensor]) -> Report:
        return Report("aten", str(tensors[0].device), "", fallbacks=self.fallbacks)
