"""Declares a definition's inputs, and converts between strides and nvFuser's `contiguity` and `stride_order`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from fusion.frontend.builder import complex_pairs, fp4
from fusion.frontend.builder.arguments import as_handle
from fusion.frontend.builder.handles import TensorView, Val
from fusion.frontend.builder.literals import (
    as_constant,
    as_dtype,
    as_flag,
    as_ints,
    as_list,
    as_permutation,
    expect_length,
    is_int,
    wrong_type,
)
from fusion.frontend.builder.recording import current, recorded
from fusion.frontend.complex_math import PART_TYPES
from fusion.ir import DataType, arithmetic
from fusion.ir.dtypes import FLOAT4S
from fusion.ir.limits import MAX_INPUTS, expect_at_most
from fusion.ir.scalar import Scalar, as_index, symbol
from fusion.ir.tensor import Input


def stored_type(dtype: DataType) -> DataType:
    """The type of a tensor's elements in the IR, where only scalars are Index, and nothing is FP4."""
    return {DataType.Index: DataType.Int, fp4.FP4: DataType.Float8_e4m3fn}.get(dtype, dtype)


def memory_order(stride_order: Sequence[int]) -> tuple[int, ...]:
    """The dims, outermost first, given each dim's rank in memory counted from the innermost."""
    return tuple(sorted(range(len(stride_order)), key=lambda dim: -stride_order[dim]))


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and `stride_order` that `define_tensor` takes for a tensor with these sizes and strides."""
    sizes, strides = as_ints(sizes, "sizes"), as_ints(strides, "strides")
    expect_length(strides, len(sizes), "strides")
    if any(stride < 0 for stride in strides):
        raise RuntimeError(f"strides cannot be negative, but are {strides}")
    dims = range(len(sizes))
    by_stride = iter(sorted((dim for dim in dims if strides[dim]), key=lambda dim: -strides[dim]))
    inner_first = [next(by_stride) if strides[dim] else dim for dim in dims][::-1]

    contiguity: list[bool | None] = []
    dense_stride = 1
    for dim in inner_first:
        if sizes[dim] == 1 or strides[dim] == 0:
            contiguity.append(None)
        else:
            contiguity.append(strides[dim] == dense_stride)
            dense_stride = strides[dim] * sizes[dim]
    return contiguity[::-1], [inner_first.index(dim) for dim in dims]


def tensor_from_shape(
    shape: Sequence[int],
    contiguity: bool | Sequence[bool | None] = False,
    dtype: DataType = DataType.Float,
    is_cpu: bool = False,
    stride_order: Sequence[int] = (),
) -> TensorView:
    """Declares a tensor for `define_tensor(shape, contiguity, ...)`."""
    # Every call checks a declared size, so a tracer's proxy of one may stand for its current value.
    sizes = [
        x.__index__() if hasattr(x, "__index__") and not isinstance(x, int) else x for x in as_list(shape, "shape")
    ]
    shape, dtype = as_ints(sizes, "shape"), dtype if _is_complex(dtype) else as_dtype(dtype, allows_fp4=True)
    if any(size < -1 for size in shape):
        raise RuntimeError(f"a size must be -1 or more, but the shape is {shape}")
    if as_flag(is_cpu, "is_cpu") and shape:
        raise RuntimeError(f"is_cpu is for 0-d tensors, but the shape is {shape}")
    order = tuple(range(len(shape)))
    if as_list(stride_order, "stride_order"):
        order = memory_order(as_permutation(stride_order, len(shape), "stride_order"))
    promises = _contiguity_by_dim(contiguity, shape, order)
    expanded = [dim for dim, size in enumerate(shape) if promises[dim] is None and size != 1]
    if dtype in FLOAT4S:
        shape = _shape_of_pairs(shape, dtype, order, expanded)

    name = _next_name()
    extents = tuple(
        symbol(f"{name}.size{dim}", low=0) if size == -1 else as_index(size) for dim, size in enumerate(shape)
    )
    if dtype in FLOAT4S:
        handle: Val = fp4.unpacked(Input((), extents, DataType.Byte, order, promises), order, expanded)
    elif dtype not in PART_TYPES:
        handle = TensorView(Input((), extents, stored_type(dtype), order, promises, is_cpu), dtype, expanded)
    elif is_cpu:
        handle = _split(*(TensorView(Input((), (), PART_TYPES[dtype], (), (), True)) for _ in range(2)))
    else:
        pairs = Input((), (*extents, as_index(2)), PART_TYPES[dtype], (*order, len(order)), (*promises, True))
        handle = complex_pairs.unpacked(pairs, expanded)
    assert isinstance(handle, TensorView)
    current().unregistered[handle] = None
    return handle


def _is_complex(dtype: object) -> bool:
    return isinstance(dtype, DataType) and dtype in PART_TYPES


def _split(real: Val, imaginary: Val) -> Val:
    """The handle of a complex input that is passed by value, as two real arguments."""
    whole = complex_pairs.joined(real, imaginary)
    whole._is_split = True
    return whole


def _next_name() -> str:
    """The name of the next declared value: its position, if values are registered in the order of declaration."""
    recording = current()
    count = len(recording.inputs) + len(recording.unregistered)
    expect_at_most(count + 1, MAX_INPUTS, "the definition", "inputs")
    return f"in{count}"


def register(handle: Val) -> None:
    """Makes a declared value the next input."""
    recording = current()
    if as_handle(handle, "input", allows_complex=True) not in recording.unregistered:
        raise RuntimeError(
            f"an input must come from define_tensor or define_scalar and be added once, but got {handle}"
        )
    del recording.unregistered[handle]
    extents = () if isinstance(handle._stored, Scalar) else handle._stored.shape
    position = len(recording.inputs)
    recording.input_sizes.update({x: (position, dim) for dim, x in enumerate(extents) if not x.is_constant})
    recording.inputs.append(handle)


@recorded
def define_tensor(*args: Any, **kwargs: Any) -> TensorView:
    """Declares a tensor as `FusionDefinition.define_tensor` does. Only `Fusion.add_input` makes it an input."""
    second = args[1] if len(args) > 1 and isinstance(args[1], list | tuple) else ()
    by_strides = any(map(is_int, second)) or kwargs.keys() & {"sizes", "strides", "static_sizes"}
    return tensor_from_strides(*args, **kwargs) if by_strides else tensor_from_shape(*args, **kwargs)


@recorded
def define_scalar(value: bool | int | float | complex | DataType | None = None, dtype: DataType | None = None) -> Val:
    """Defines a scalar as `FusionDefinition.define_scalar` does. Only `Fusion.add_input` makes it an input."""
    if isinstance(value, DataType) and dtype is None:
        value, dtype = None, value
    if dtype is DataType.Null:
        dtype = None
    if dtype is None and isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real):
        dtype = DataType.ComplexDouble
    if value is None:
        return _scalar_input(dtype or DataType.Double)
    if dtype is not None and _is_complex(dtype) and isinstance(value, numbers.Complex):
        return complex_pairs.joined(*(_constant(part, PART_TYPES[dtype]) for part in (value.real, value.imag)))
    return _constant(value, dtype)


def _constant(value: object, dtype: DataType | None) -> Val:
    literal = as_constant(value, "value")
    return Val(arithmetic.cast(literal, literal.dtype if dtype is None else as_dtype(dtype)))


def _scalar_input(dtype: DataType) -> Val:
    name = _next_name()
    if _is_complex(dtype):
        handle = _split(*(Val(symbol(f"{name}.{part}", PART_TYPES[dtype])) for part in ("real", "imag")))
    else:
        handle = Val(symbol(name, as_dtype(dtype)))
    current().unregistered[handle] = None
    return handle


def tensor_from_strides(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> TensorView:
    """Declares a tensor for `define_tensor(sizes, strides, ...)`."""
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    if any(size < -1 for size in sizes):
        raise RuntimeError(f"a size must be -1 or more, but the sizes are {list(sizes)}")
    shape = sizes if as_flag(static_sizes, "static_sizes") else [1 if size == 1 else -1 for size in sizes]
    return tensor_from_shape(shape, contiguity, dtype, is_cpu, stride_order)


def _shape_of_pairs(shape: Sequence[int], dtype: DataType, order: Sequence[int], expanded: Sequence[int]) -> list[int]:
    """The shape in torch of an FP4 input."""
    if not shape or order[-1] in expanded:
        raise RuntimeError("an FP4 input holds its pairs in its innermost dim, so it needs one that is not expanded")
    dim, size = order[-1], shape[order[-1]]
    if dtype is DataType.Float4_e2m1fn_x2 or size == -1:
        return list(shape)
    if size % 2:
        raise RuntimeError(f"dim {dim} has the odd size {size}, but it holds FP4 pairs")
    return [*shape[:dim], size // 2, *shape[dim + 1 :]]


def _contiguity_by_dim(contiguity: object, shape: Sequence[int], order: Sequence[int]) -> tuple[bool | None, ...]:
    """The contiguity of each logical dim, as the IR lists it. The user lists it in memory order."""
    if isinstance(contiguity, bool):
        return tuple(None if size == 1 else contiguity for size in shape)
    entries = as_list(contiguity, "contiguity")
    expect_length(entries, len(shape), "contiguity")
    for dim, entry in zip(order, entries):
        if entry is not None and not isinstance(entry, bool):
            raise wrong_type("each entry of contiguity", "True, False or None", entry)
        if entry is not None and shape[dim] == 1:
            raise RuntimeError(f"dim {dim} has size 1, so its contiguity must be None, but is {entry}")
    return tuple(entries[order.index(dim)] for dim in range(len(shape)))
