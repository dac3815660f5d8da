"""Writes a recording out as Python: the calls that made it, and a script that runs them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusion._version import VERSION
from fusion.frontend import ops
from fusion.frontend.handles import TensorView, Val
from fusion.frontend.recording import Recording
from fusion.frontend.statements import Expr
from fusion.ir import DataType
from fusion.ir.layout import VECTOR_BYTES
from fusion.ir.values import span_bytes

_DECLARATIONS = ("define_tensor", "define_scalar", "define_vector")


def function_source(recording: Recording) -> str:
    """A function that records the same program. It needs only `FusionDefinition` and `DataType` in scope."""
    inputs = dict.fromkeys(handle._made_in for handle in recording.inputs if handle._made_in is not None)
    others = (call for call in recording.calls if call not in inputs and _is_math(call))
    names: dict[tuple[Expr | None, int], str] = {}
    lines = [_line(call, names) for call in (*inputs, *others)]
    return "\n    ".join(["def nvfuser_fusion(fd: FusionDefinition) -> None:", *(lines or ["pass"])]) + "\n"


def is_only_math(recording: Recording) -> bool:
    """Whether `function_source` tells all. It leaves out schedules and meshes."""
    is_scheduled = recording.schedule is not None or recording.tuning is not None
    return not is_scheduled and all(_is_math(call) or call.name == "add_input" for call in recording.calls)


def _is_math(call: Expr) -> bool:
    return call.name in (*_DECLARATIONS, "add_output") or call.name in ops.__all__


def _line(call: Expr, names: dict[tuple[Expr | None, int], str]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        if not isinstance(value, Val):
            return _literal(value)
        if value._size_of is not None and (value._made_in, value._number) not in names:
            return f"{text(value._size_of[0])}.size({value._size_of[1]})"
        return names[value._made_in, value._number]

    arguments = [*map(text, call.arguments), *(f"{key}={text(value)}" for key, value in call.keywords.items())]
    expression = f"fd.{'ops.' * (call.name in ops.__all__)}{call.name}({', '.join(arguments)})"
    if call.result is None:
        return expression
    targets = []
    for position, result in enumerate(call.results):
        targets.append(f"{'T' if isinstance(result, TensorView) else 'S'}{len(names)}" if result else "_")
        names[call, position] = targets[-1]
    return f"{targets[0] if isinstance(call.result, Val) else '[' + ', '.join(targets) + ']'} = {expression}"


def _literal(value: object) -> str:
    if value is None or isinstance(value, bool | DataType):
        return repr(value)
    if isinstance(value, numbers.Integral):
        return repr(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    if isinstance(value, numbers.Complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    return repr(str(value))


def example_sources(inputs: Sequence[Any]) -> list[str]:
    """For each input, an expression that makes its like. None holds a tensor's data."""
    return [_example(x) if isinstance(x, torch.Tensor) else _literal(x) for x in inputs]


def _example(x: torch.Tensor) -> str:
    offset = x.data_ptr() % VECTOR_BYTES // x.itemsize
    count, device = span_bytes(x) // x.itemsize + offset, f"device={str(x.device)!r}"
    if x.dtype is torch.float4_e2m1fn_x2:
        memory = f"torch.randint(256, ({count},), dtype=torch.uint8, {device}).view({x.dtype})"
    elif x.is_floating_point() or x.is_complex():
        memory = f"torch.randn({count}, {'dtype=torch.complex128, ' * x.is_complex()}{device}).to({x.dtype})"
    else:  # Integers may be indices or offsets, so they keep to the range that they had.
        low, high = (int(x.long().min()), int(x.long().max())) if x.numel() else (0, 0)
        bounds = f"{min(low, 2**63 - 2)}, {min(high + 1, 2**63 - 1)}"
        memory = f"torch.randint({bounds}, ({count},), {device}).to({x.dtype})"
    return f"{memory}.as_strided({tuple(x.shape)}, {x.stride()}, {offset})"


def script(recording: Recording, examples: Sequence[str] | None) -> str:
    return "\n".join(_script_lines(recording, examples)) + "\n"


def _script_lines(recording: Recording, examples: Sequence[str] | None) -> Iterator[str]:
    settings = ", ".join(f"{name}={value!r}" for name, value in recording.settings._asdict().items())
    yield f"# fusion {VERSION}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    yield from ("import torch", "from fusion import DataType, FusionDefinition", "", "", function_source(recording), "")
    yield from (f"with FusionDefinition({settings}) as fd:", "    nvfuser_fusion(fd)")
    if examples is not None:
        yield from ("", "inputs = [", *(f"    {each}," for each in examples), "]", "outputs = fd.execute(inputs)")
