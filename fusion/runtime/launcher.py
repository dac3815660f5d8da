"""Generates the hot path: one straight-line Python function for a call's signature, and one for each plan.

Every number reaches the text through the function's globals, so plans that differ only in their sizes share byte code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch

from fusion.backends.code import KernelCode
from fusion.backends.cpu.pages import with_huge_pages
from fusion.backends.torch_internals import allocator, is_zero_tensor, layout_guard
from fusion.ir.dtypes import DataType, Kind
from fusion.ir.evaluate import Evaluator, compute
from fusion.ir.extern import EXTERN_OPS
from fusion.ir.graph import Graph
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.ops import highest, lowest, represent
from fusion.ir.scalar import Scalar, walk
from fusion.runtime.kernels import Compiled
from fusion.runtime.plan import Allocate, Extern, Free, Launch, Plan, View
from fusion.runtime.source import Namespace, listed
from fusion.runtime.timing import Timer

Launcher: TypeAlias = Callable[[Sequence[Any]], list[torch.Tensor]]


class _Function(Namespace):
    """A Python function under construction. It takes a list of arguments, and unpacks them as `x0`, `x1`, ..."""

    def __init__(self, name: str, inputs: int) -> None:
        super().__init__()
        self.name, self.lines = name, [f"[{_listed(range(inputs))}] = arguments"]

    def finish(self) -> Any:
        return self.define(f"{self.name}(arguments)", self.lines)


def signature_function(graph: Graph, shaping: set[int]) -> Callable[[Sequence[Any]], Hashable]:
    """Generates the function that gives a call's signature: equal for two calls only if one plan suits both.

    `shaping` are the positions of the scalar inputs that decide shapes. The function may raise on a bad call.
    """
    function, parts = _Function("signature", len(graph.inputs)), []
    for slot, declared in enumerate(graph.inputs):
        x = f"x{slot}"
        parts.append(f"type({x})")
        if not isinstance(declared, Scalar):
            parts.append(f"{x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.data_ptr() % {VECTOR_BYTES}")
            parts.append(f"{x}.is_neg() or {function.constant(is_zero_tensor)}({x})")
        elif slot in shaping:
            parts.append(x)
        elif declared.dtype.kind is Kind.INTEGER:
            parts.append(f"{lowest(declared.dtype)} <= {x} <= {highest(declared.dtype)}")
    function.lines.append(f"return ({listed(parts)})")
    return function.finish()  # type: ignore[no-any-return]


def match_function(graph: Graph, shaping: set[int], arguments: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """Generates a test that a call has the signature of `arguments`. It is quicker than computing the signature.

    The test may raise on a bad call.
    """
    function = _Function("matches", len(graph.inputs))
    tensors = [slot for slot, declared in enumerate(graph.inputs) if not isinstance(declared, Scalar)]
    tests = [f"not x{slot}.is_nested" for slot in tensors]  # Torch's guard aborts the process on one.
    tests.append(f"{function.constant(layout_guard(*(arguments[slot] for slot in tensors)))}({_listed(tensors)})")
    for slot, (declared, given) in enumerate(zip(graph.inputs, arguments, strict=True)):
        if not isinstance(declared, Scalar):
            tests.append(f"x{slot}.data_ptr() % {VECTOR_BYTES} == {function.constant(given.data_ptr() % VECTOR_BYTES)}")
            continue
        tests.append(f"type(x{slot}) is {function.constant(type(given))}")
        if slot in shaping:
            tests.append(f"x{slot} == {function.constant(given)}")
        elif declared.dtype.kind is Kind.INTEGER:
            tests.append(f"{lowest(declared.dtype)} <= x{slot} <= {highest(declared.dtype)}")
    function.lines.append(f"return {' and '.join(tests)}")
    return function.finish()  # type: ignore[no-any-return]


def plan_function(
    plan: Plan,
    graph: Graph,
    kernels: Mapping[KernelCode, Compiled],
    evaluate: Evaluator,
    arguments: Sequence[Any],
    device: torch.device,
    timer: Timer | None = None,
    consumed: Sequence[int] = (),
) -> Launcher:
    """Generates the launcher of a plan, with one line for each step.

    It takes the `consumed` arguments out of the caller's list, and drops each after its last use.
    """
    function = _Function("run", len(arguments))
    constant, lines = function.constant, function.lines
    inputs = {
        symbol: f"x{slot}.item()" if isinstance(arguments[slot], torch.Tensor) else f"x{slot}"
        for slot, symbol in enumerate(graph.inputs)
        if isinstance(symbol, Scalar)
    }
    values = RunTimeValues(function, inputs, lambda x: constant(evaluate(x)), lines.append)
    lines += (f"arguments[{slot}] = None" for slot in consumed)
    for step in plan.freeing(consumed):
        match step:
            case Allocate(slot, shape, strides, dtype):
                allocate = functools.partial(allocator_for(step, device), shape, strides, dtype)
                lines.append(f"x{slot} = {constant(allocate)}()")
            case View(slot, base, shape, strides, offset):
                lines.append(f"x{slot} = {constant(functools.partial(_view, shape, strides, offset))}(x{base})")
            case Extern(results, op, slots):
                call, passed = extern_call(step, device), listed(map(values.name, step.values))
                timed = timer.library(call, op) if timer else call
                lines.append(f"{_listed(results)}= {constant(timed)}({_listed(slots)}{passed})")
            case Launch():
                launch = kernels[step.code].loaded.prepare(step.grid, step.sizes, step.maps)
                launch = timer.kernel(launch, step, kernels[step.code]) if timer else launch
                passed = listed(map(values.name, step.values))
                lines.append(f"{constant(launch)}(({_listed(step.slots)}), ({passed}))")
            case Free(slot):
                lines.append(f"del x{slot}")
    lines.append(f"return [{_listed(plan.results)}]")
    return function.finish()  # type: ignore[no-any-return]


def _listed(slots: Iterable[int]) -> str:
    return listed(f"x{slot}" for slot in slots)


def allocator_for(step: Allocate, device: torch.device) -> Callable[..., torch.Tensor]:
    """The function that makes the step's tensor from a shape, strides and a dtype."""
    nbytes = math.prod(step.shape) * step.dtype.itemsize
    return with_huge_pages(allocator(device), nbytes) if device.type == "cpu" else allocator(device)


def extern_call(step: Extern, device: torch.device) -> Callable[..., list[torch.Tensor]]:
    """The function that makes the step's results from its tensors and its values."""
    return functools.partial(_call, EXTERN_OPS[step.op], step.positions, tuple(map(_dense_in, step.orders)), device)


class RunTimeValues:
    """Emits the scalar arithmetic that depends on a call's scalar inputs.

    `inputs` has the Python that gives each of those. `fixed` names a scalar that depends on sizes alone, and `emit`
    takes each new statement.
    """

    def __init__(
        self,
        namespace: Namespace,
        inputs: Mapping[Scalar, str],
        fixed: Callable[[Scalar], str],
        emit: Callable[[str], None],
    ) -> None:
        self.constant, self.inputs, self.fixed, self.emit = namespace.constant, inputs, fixed, emit
        self.names: dict[Scalar, str] = {}

    def name(self, value: Scalar) -> str:
        for x in walk([value], self.names):
            if x not in self.names and (x in self.inputs or any(arg in self.names for arg in x.args)):
                call = self._text(x)
                self.names[x] = f"value{len(self.names)}"
                self.emit(f"{self.names[x]} = {call}")
        return self.names.get(value) or self.fixed(value)

    def _text(self, x: Scalar) -> str:
        constant = self.constant
        if x in self.inputs:
            if x.dtype is DataType.Double:  # The usual scalar input, which needs no rounding.
                return f"float({self.inputs[x]})"
            return f"{constant(represent)}({self.inputs[x]}, {constant(x.dtype)})"
        args = ", ".join(self.names.get(arg) or self.fixed(arg) for arg in x.args)
        if x.op == "cast":
            return f"{constant(represent)}({args}, {constant(x.dtype)})"
        return f"{constant(compute)}({constant(x)}, [{args}])"


def _view(shape: tuple[int, ...], strides: tuple[int, ...], offset: int, base: torch.Tensor) -> torch.Tensor:
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset).detach()


def _dense_in(order: tuple[int, ...]) -> Callable[[torch.Tensor], torch.Tensor]:
    """The function that gives a tensor with no gaps and with its dims in this order. It copies only if it must."""
    if order == tuple(sorted(order)):
        return torch.Tensor.contiguous
    back = tuple(map(order.index, range(len(order))))
    return lambda x: x.permute(order).contiguous().permute(back)


def _call(
    function: Callable[..., Any],
    positions: Sequence[int] | None,
    layouts: Sequence[Callable[[torch.Tensor], torch.Tensor]],
    device: torch.device,
    *operands: Any,
) -> list[torch.Tensor]:
    """Runs an extern call, and returns the results that are used, in the layouts that the plan assumes."""
    with plain_aten(device):
        found = function(*operands)
        if positions is None:
            return [layouts[0](found)]
        return [lay_out(found[position]) for position, lay_out in zip(positions, layouts, strict=True)]


@contextmanager
def plain_aten(device: torch.device) -> Iterator[None]:
    """Keeps the caller's autograd and autocast from reaching the ATen calls of a plan."""
    with torch.no_grad():
        if torch.is_autocast_enabled(device.type):
            with torch.autocast(device.type, enabled=False):
                yield
        else:
            yield
