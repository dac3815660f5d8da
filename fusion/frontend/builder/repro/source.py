"""Writes a recording out as Python: the calls that made it."""

from __future__ import annotations

import enum
import itertools
import math
import numbers
import operator
from typing import Any, SupportsIndex

import numpy

from fusion.distributed.mesh import Mesh
from fusion.frontend.builder import ops
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.multidevice.annotations import is_sharded
from fusion.frontend.builder.recording import Recording
from fusion.frontend.builder.scheduling import propagation
from fusion.frontend.builder.statements import Expr
from fusion.ir import DataType, Scalar

_DECLARATIONS = ("define_tensor", "define_scalar", "define_vector")
_NOT_WRITTEN = ("add_input", "set_allocation_domain")
"""The calls that the source omits: it declares inputs in their order, and an allocation domain is only checked."""


def function_source(recording: Recording, *, with_schedule: bool = False) -> str:
    """The source of a function that records the same program. It needs only `FusionDefinition` and `DataType`.

    A sharded program always includes its schedule, as splits and bindings are what say how its tensors are sharded.
    """
    writer, with_schedule = _Writer(recording), with_schedule or is_sharded(recording)
    inputs = dict.fromkeys(handle._made_in for handle in recording.inputs if handle._made_in is not None)
    for call in (*inputs, *(call for call in recording.calls if call not in inputs)):
        if _is_math(call) or (with_schedule and call.name not in _NOT_WRITTEN):
            writer.write(call)
        elif call.subject is not None and isinstance(call.result, Val):  # A cache has the values of its tensor.
            writer.names[call.result] = writer.text(call.subject)
    if with_schedule:
        writer.ask_for_loops()
    imports = [f"from fusion import {', '.join(sorted(writer.imports))}"] * bool(writer.imports)
    return (
        "\n    ".join(["def nvfuser_fusion(fd: FusionDefinition) -> None:", *imports, *(writer.lines or ["pass"])])
        + "\n"
    )


def is_only_math(recording: Recording) -> bool:
    """True if the program has no schedule and no mesh."""
    is_scheduled = recording.schedule is not None or recording.tuning is not None
    return not is_scheduled and all(_is_math(call) or call.name == "add_input" for call in recording.calls)


def _is_math(call: Expr) -> bool:
    return call.name in (*_DECLARATIONS, "add_output") or call.name in ops.__all__


class _Writer:
    """Writes calls as lines of Python, and names the handles that they return."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.numbers = recording, itertools.count()
        self.names: dict[Val, str] = {}
        self.lines: list[str] = []
        self.imports: set[str] = set()

    def write(self, call: Expr) -> None:
        expression = self._expression(call)
        if call.result is None or call.result is call.subject:
            self.lines.append(expression)
            return
        targets = [*map(self._new_name, call.results)]
        self.lines.append(
            f"{targets[0] if isinstance(call.result, Val) else '[' + ', '.join(targets) + ']'} = {expression}"
        )

    def ask_for_loops(self) -> None:
        """Repeats each bare request for a tensor's loops, as that alone gives the tensor a buffer of its own."""
        subjects = {call.subject for call in self.recording.calls if call.name not in _NOT_WRITTEN}
        asked = (x for x in self.recording.meshes if x._scheduled_as is not None and x not in subjects)
        self.lines += [f"{self.text(x)}.get_loop_domain()" for x in asked]

    def _new_name(self, result: Val | None) -> str:
        if result is None:
            return "_"
        self.names[result] = f"{'T' if isinstance(result, TensorView) else 'S'}{next(self.numbers)}"
        return self.names[result]

    def _expression(self, call: Expr) -> str:
        arguments = [*map(self.text, call.arguments), *(f"{key}={self.text(x)}" for key, x in call.keywords.items())]
        if call.name == "parallelize":
            owner = f"{self.text(call.subject)}.axis({arguments.pop(0)})."
        elif call.subject is not None:
            owner = f"{self.text(call.subject)}."
        elif call.name in _DECLARATIONS and isinstance(call.result, Val) and call.result in self.recording.unregistered:
            self.imports.add(call.name)  # The module's own function, which registers no input.
            owner = ""
        else:
            owner = (
                "fd.ops." if call.name in ops.__all__ else "fd.sched." if call.name in propagation.__all__ else "fd."
            )
        return f"{owner}{call.name}({', '.join(arguments)})"

    def text(self, value: Any) -> str:
        """The source text of an argument."""
        if isinstance(value, list):  # A list of ops can only be `cached_uses`, where none means the same as all.
            return f"[{', '.join(self.text(each) for each in value if not isinstance(each, Expr))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{literal(key)}: {literal(x)}' for key, x in value.items())}}}"
        if isinstance(value, Val):
            return self.names.get(value) or (self._output(value) if value.is_tensor() else self._extent(value))
        if isinstance(value, Mesh):
            self.imports.add("multidevice")
        elif isinstance(value, enum.Enum) and not isinstance(value, DataType):
            self.imports.add(type(value).__name__)
        return literal(value)

    def _output(self, value: Val) -> str:
        """The text of a tensor that no call returned: the converted or packed form that `add_output` made."""
        outputs: list[Val] = [x for x, _ in self.recording.outputs()]
        return f"fd.fusion.outputs()[{outputs.index(value)}]"

    def _extent(self, value: Val) -> str:
        """The text of a scalar that no call returned: the size of a dim, or the extent of an axis."""
        if value._size_of is not None:
            return f"{self.text(value._size_of[0])}.size({value._size_of[1]})"
        extent = value._value
        assert isinstance(extent, Scalar)
        if extent.is_constant:
            return f"fd.define_scalar({extent.value}, DataType.Index)"
        for x, name in self.names.items():
            if isinstance(x, TensorView) and extent in x._value.shape:
                return f"{name}.size({x._value.shape.index(extent)})"
        raise RuntimeError(f"the extent {extent} of a split or merged axis is an operand, and has no source text")


def literal(value: object) -> str:
    """Python source for a number, an enum, a mesh or a string."""
    if value is None or isinstance(value, DataType):
        return repr(value)
    if isinstance(value, bool | numpy.bool_):
        return repr(bool(value))
    if isinstance(value, enum.Enum):
        return f'{type(value).__name__}["global"]' if value.name == "global" else f"{type(value).__name__}.{value.name}"
    if isinstance(value, Mesh):
        return f"multidevice.DeviceMesh({numpy.reshape(value.ranks, value.shape or -1).tolist()})"
    if isinstance(value, SupportsIndex):
        return repr(operator.index(value))
    if isinstance(value, numbers.Real):
        return repr(float(value)) if math.isfinite(value) else f'float("{float(value)}")'
    if isinstance(value, numbers.Complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return repr(str(value))
