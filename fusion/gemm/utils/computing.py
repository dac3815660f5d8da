"""Runs a graph that returns new tensors. Under `torch.compile`, that is one custom op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusion import ir
from fusion.gemm.calls import call, compiled
from fusion.gemm.custom_ops import returns
from fusion.ir.evaluate import Evaluator
from fusion.ir.primitives import copy
from fusion.ir.tensor import Input
from fusion.runtime import Executor, Report


@dataclass(frozen=True)
class Job:
    """A runner of the graph `build(*parameters)`, which takes a call's tensors and returns new ones."""

    build: Callable[..., ir.Graph]
    parameters: tuple[Hashable, ...]
    error: str | None = None
    """If this is set, the graph's last output is a Bool. The host reads it, and raises this message if it is true."""

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = self._executor.run(tensors)
        if self.error is not None and results.pop().item():
            raise RuntimeError(self.error)
        return results

    def explain(self, tensors: Sequence[torch.Tensor]) -> Report:
        return self._executor.explain(tensors)

    @property
    def graph(self) -> ir.Graph | None:
        """The graph for `torch.compile` to inline, or None if the host must read a result."""
        return self._executor.graph if self.error is None else None

    def blank_results(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph, evaluate = self.build(*self.parameters), Evaluator()
        for declared, given in zip(graph.inputs, tensors, strict=True):
            assert isinstance(declared, Input)
            for extent, size in zip(declared.shape, given.shape, strict=True):
                evaluate.bind(extent, size)
        values = [output.value for output in (graph.outputs if self.error is None else graph.outputs[:-1])]
        return [tensors[0].new_empty(evaluate.all(x.shape), dtype=x.dtype.torch_dtype) for x in values]

    @functools.cached_property
    def _executor(self) -> Executor:
        return compiled(self.build, *self.parameters)


Options: TypeAlias = tuple[int | tuple[int, ...], ...]
Prepare: TypeAlias = Callable[..., Job]
"""Takes a call's options, which are integers or tuples of them, and then its tensors. It raises if they are bad."""
Compute: TypeAlias = Callable[[Options, tuple[torch.Tensor, ...]], list[torch.Tensor]]

_PREPARERS: dict[str, Prepare] = {}


def computing(prepare: Prepare) -> Compute:
    """Turns a function that checks a call and returns its `Job` into one that runs it: `f(options, tensors)`."""
    name = prepare.__name__
    _PREPARERS[name] = prepare
    return lambda options, tensors: _compute(name, options, tensors)


def _blank_results(name: str, options: Options, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    return _PREPARERS[name](*map(_fixed, options), *tensors).blank_results(tensors)


def _fixed(option: object) -> object:
    """The option with each symbolic integer specialised to its value."""
    if isinstance(option, tuple):
        return tuple(map(_fixed, option))
    return int(option) if isinstance(option, torch.SymInt) else option


@returns(_blank_results, as_list=True)
def _compute(name: str, options: Options, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    results = call(_PREPARERS[name], options, tensors)
    # Under `explain` nothing runs, and the caller still wants tensors.
    return results if isinstance(results, list) else _blank_results(name, options, tensors)


def returning(inputs: Sequence[ir.Tensor], *values: ir.Tensor) -> ir.Graph:
    """A graph whose results are contiguous, whatever the strides of its inputs."""
    return ir.Graph(tuple(inputs), tuple(ir.Output(copy(x, range(x.rank))) for x in values))
