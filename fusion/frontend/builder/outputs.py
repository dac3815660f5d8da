"""Declares a definition's outputs, both those that are returned and those that are written into an input."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.frontend.builder import complex_pairs, fp4, ops
from fusion.frontend.builder.arguments import as_handle
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.ops.broadcasting import require_equal
from fusion.frontend.builder.ops.promotion import convert
from fusion.frontend.builder.recording import current
from fusion.ir.tensor import Input


def add_output(output: Val, alias_input: Val | None = None) -> None:
    output = as_handle(output, "output", allows_complex=True)
    if not isinstance(output, TensorView):
        raise RuntimeError(f"an output must be a tensor, but got the scalar {output}")
    if alias_input is None:
        current().returned.append(_storable(output))
    else:
        _write_in_place(output, as_handle(alias_input, "alias_input", allows_complex=True))


def _write_in_place(output: TensorView, target: Val) -> None:
    recording = current()
    if not (isinstance(target, TensorView) and isinstance(target._stored, Input)):
        raise RuntimeError(f"alias_input must be a tensor input, but {target} is not one")
    if target not in recording.inputs:
        raise RuntimeError(f"alias_input must be a tensor input, but {target} has not been made one")
    position = recording.inputs.index(target)
    if position in recording.written:
        raise RuntimeError(f"another output is already written into input {position}")
    if target._expanded:
        raise RuntimeError(f"input {position} cannot be written: its dim {min(target._expanded)} is expanded")
    if target._stored.on_host:
        raise RuntimeError(f"input {position} cannot be written: an is_cpu tensor is passed by value")
    if output.ndim != target.ndim:
        raise RuntimeError(f"the output has rank {output.ndim}, but input {position} has rank {target.ndim}")
    for dim, extents in enumerate(zip(target._value.shape, output._value.shape)):
        require_equal(*extents, f"dim {dim} of input {position} and of the output")
    if output._parts and not target._parts:
        raise RuntimeError(f"the output is complex, but input {position} is {target}")
    if output._dtype is not target._dtype:
        output = ops.cast(output, target._dtype) if target._parts else convert(output, target._dtype)  # type: ignore[assignment]
    recording.written[position] = _storable(output, target._stored.order)


def _storable(x: TensorView, order: Sequence[int] | None = None) -> TensorView:
    """`x` in the form that is stored: packed if it is FP4, and interleaved if it is complex."""
    return fp4.packed(x, order) if x._dtype is fp4.FP4 else complex_pairs.packed(x, order) if x._parts else x
