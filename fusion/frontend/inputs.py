"""Declared inputs, and the terms in which the builder describes memory layouts."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.frontend import fp4
from fusion.frontend.handles import TensorView, Val
from fusion.frontend.literals import (
    as_dtype,
    as_flag,
    as_ints,
    as_list,
    as_permutation,
    expect_length,
    wrong_type,
)
from fusion.frontend.recording import current
from fusion.ir import DataType
from fusion.ir.dtypes import FLOAT4S
from fusion.ir.scalar import as_index, symbol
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
    shape, dtype = as_ints(shape, "shape"), as_dtype(dtype, allows_fp4=True)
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

    recording = current()
    position = len(recording.inputs)
    extents = tuple(
        symbol(f"in{position}.size{dim}", low=0) if size == -1 else as_index(size) for dim, size in enumerate(shape)
    )
    if dtype in FLOAT4S:
        handle = fp4.unpacked(Input((), extents, DataType.Byte, order, promises), order, expanded)
    else:
        handle = TensorView(Input((), extents, stored_type(dtype), order, promises, is_cpu), dtype, expanded)
    recording.input_sizes.update({extents[dim]: (position, dim) for dim, size in enumerate(shape) if size == -1})
    recording.inputs.append(handle)
    return handle


def tensor_from_strides(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> TensorView:
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    if any(size < -1 for size in sizes):
        raise RuntimeError(f"a size must be -1 or more, but the sizes are {list(sizes)}")
    shape = sizes if as_flag(static_sizes, "static_sizes") else [1 if size == 1 else -1 for size in sizes]
    return tensor_from_shape(shape, contiguity, dtype, is_cpu, stride_order)


def scalar_input(dtype: DataType) -> Val:
    inputs = current().inputs
    inputs.append(Val(symbol(f"in{len(inputs)}", as_dtype(dtype))))
    return inputs[-1]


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
    """The user lists contiguity in memory order, and the IR by logical dim."""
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
