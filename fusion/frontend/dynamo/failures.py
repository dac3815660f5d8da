"""What happens when fusion itself fails: one warning, a script that shows the fault, and ATen in its place."""

from __future__ import annotations

import dataclasses
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusion.frontend.dynamo.nodes import op_name
from fusion.frontend.dynamo.options import Options
from fusion.ir import Graph, Scalar, Tensor
from fusion.ir.binding import is_host_scalar
from fusion.ir.generator import GENERATOR
from fusion.ir.graph import without_generator
from fusion.ir.scalar import walk
from fusion.ir.values import span_bytes
from fusion.runtime import Failure

_HEADER = '''"""Builds a kernel that fusion failed to build. It holds sizes and constants, and no tensor's data."""

from math import inf, nan

import torch

from fusion.ir import DataType, Graph, Output
from fusion.ir.generator import GENERATOR
from fusion.ir.scalar import Facts, node
from fusion.runtime import Executor
'''


class Failures:
    """Handles the failures of one captured graph, forward and backward. It raises if `strict`, and else warns once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._has_warned = False
        self._batch_dependent: set[str] = set()
        """The work of which a warning has said that it is not batch-invariant."""

    @property
    def has_warned(self) -> bool:
        return self._has_warned or bool(self._batch_dependent)

    def batch_dependent(self, work: Iterable[str]) -> None:
        """Batch invariance was asked for, and cannot be promised for this work. Each piece is reported once."""
        if new := [each for each in dict.fromkeys(work) if each not in self._batch_dependent]:
            message = "\n- ".join(["fusion cannot promise batch invariance for this graph:", *new])
            if self._options.strict:
                raise RuntimeError(message)
            self._batch_dependent.update(new)
            warnings.warn(f'{message}\noptions={{"strict": True}} raises instead.', RuntimeWarning, stacklevel=1)

    def importing(self, node: Node, error: Exception) -> None:
        if self._options.strict:
            raise error
        self._warn(
            f"fusion could not import {op_name(node)}, so ATen runs it. This is the node:\n{node.format_node()}", error
        )

    def planning(self, error: Exception) -> None:
        if self._options.strict:
            raise error
        self._warn("fusion could not plan a graph, so ATen runs all of it.", error)

    def contradicted(self, error: Exception) -> None:
        """A call was run in eager because it was bound to fail, and it did not."""
        if self._options.strict:
            raise error
        self._warn("fusion expected a call to fail, and so ran it in eager, where it did not.", error)

    def building(self, failure: Failure) -> None:
        if self._options.strict:
            raise failure.error
        if not self._has_warned:
            reproduction = _save(failure, self._options)
            self._warn(f"fusion could not build a kernel, so ATen runs its ops. {reproduction}", failure.error)

    def _warn(self, message: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = 'fusion.explain lists all such ops, and options={"strict": True} raises instead.'
            warnings.warn(f"{message}\n{advice}\n{type(error).__name__}: {error}", RuntimeWarning, stacklevel=1)


def _save(failure: Failure, options: Options) -> str:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="fusion_failure_", suffix=".py", delete=False) as file:
            file.write(_script(failure, options))
    except OSError as error:
        return f"No script that reproduces this could be written ({error.strerror})."
    return f"To reproduce this, run: python {file.name}"


def _script(failure: Failure, options: Options) -> str:
    """Python source that builds the failed region again."""
    kinds = sorted({f"from {type(x).__module__} import {type(x).__name__}" for x in failure.graph.nodes})
    arguments = failure.arguments[: len(without_generator(failure.graph).inputs)]
    lines = [_HEADER.rstrip(), *kinds, "", *_rebuild(failure.graph), "arguments = ["]
    lines += [f"    {_stand_in(each, failure.device)}," for each in arguments]
    settings = f"matmul={options.matmul!r}" + ", batch_invariant=True" * options.batch_invariant
    settings += f", arch={options.arch!r}" if options.arch else ""
    executor = f"Executor(graph, {failure.backend!r}, few_kernels=True, {settings})"
    return "\n".join([*lines, "]", f"{executor}.explain(arguments, torch.device({str(failure.device)!r}))", ""])


def _rebuild(graph: Graph) -> Iterator[str]:
    """Lines of Python that construct `graph`."""
    names: dict[Tensor | Scalar, str] = {x: f"GENERATOR[{number}]" for number, x in enumerate(GENERATOR)}

    def text(value: Any) -> str:
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return f"({''.join(f'{text(each)}, ' for each in value)})"
        return names[value] if isinstance(value, Tensor | Scalar) else repr(value)

    scalars = [x for x in graph.inputs if isinstance(x, Scalar)]
    for scalar in walk([*scalars, *(each for x in graph.nodes for each in (*x.shape, *x.scalars))]):
        if scalar not in names:
            names[scalar] = f"s{len(names)}"
            yield f"{names[scalar]} = node{text((scalar.op, scalar.args, scalar.dtype, scalar.attr))}"
    for x in graph.nodes:
        if x not in names:
            names[x] = f"t{len(names)}"
            fields = tuple(getattr(x, each.name) for each in dataclasses.fields(x))
            yield f"{names[x]} = {type(x).__name__}{text(fields)}"
    outputs: Sequence[str] = [f"Output({names[output.value]}, {output.target}), " for output in graph.outputs]
    yield f"graph = Graph({text(graph.inputs)}, ({''.join(outputs)}))"


def _stand_in(argument: Any, device: torch.device) -> str:
    """Python for a tensor of zeros with the argument's layout and alignment."""
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    offset = int(argument.storage_offset()) % 16
    count, where = (
        span_bytes(argument) // argument.itemsize + offset,
        "cpu" if is_host_scalar(argument) else str(device),
    )
    memory = f"torch.zeros({count}, dtype={argument.dtype}, device={where!r})"
    return f"{memory}.as_strided({tuple(argument.shape)}, {argument.stride()}, {offset})"
