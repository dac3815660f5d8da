"""Checks of arguments. Each error names the argument, what it is, and what it must be."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, TypeAlias

from torch import Tensor, dtype, int32, strided

from fusion.frontend.inlining import is_traced
from fusion.gemm.settings import insists_on_kernels

TMA_BYTES = 16
"""TMA and `cp.async` need a tensor's base address and outer strides to be multiples of this many bytes."""

Pair: TypeAlias = tuple[Tensor, Tensor]
"""Quantised data, and its scales."""
Argument: TypeAlias = Tensor | Pair


def matched_sizes(**arguments: tuple[Tensor, str]) -> dict[str, int]:
    """Checks that the tensors are on one device and agree in their sizes, and returns the size of each letter.

    Each argument is a tensor with a letter for each dim. A capital letter marks a dim that is stored at half its size,
    because a byte holds two FP4 values.
    """
    sizes: dict[str, int] = {}
    fixed_by: dict[str, str] = {}
    first_name, (first, _) = next(iter(arguments.items()))
    for name, (x, dims) in arguments.items():
        expect_tensor(name, x)
        expect_same_device(name, x, first_name, first)
        shape = ", ".join(f"{letter}/2" if letter.isupper() else letter.upper() for letter in dims)
        described = f"{name} has shape {list(x.shape)}, but it must be [{shape}]"
        if x.dim() != len(dims):
            raise RuntimeError(described)
        for written, stored in zip(dims, x.shape, strict=True):
            letter, size = written.lower(), stored * (2 if written.isupper() else 1)
            fixed_by.setdefault(letter, name)
            if sizes.setdefault(letter, size) != size:
                raise RuntimeError(f"{described}, and {fixed_by[letter]} has {letter.upper()} = {sizes[letter]}")
    return sizes


def checked_pair(name: str, x: object) -> Pair:
    if not isinstance(x, tuple | list) or len(x) != 2:
        given = f"has {len(x)} items" if isinstance(x, tuple | list) else f"is of type {type(x).__name__}"
        raise RuntimeError(f"{name} {given}, but it must be a pair (data, scales)")
    expect_tensor(name, x[0])
    expect_tensor(f"sf{name}", x[1])
    expect_same_device(f"sf{name}", x[1], name, x[0])
    return x[0], x[1]


def either_name(name: str, current: Any, older: Any, error: type[Exception] = RuntimeError) -> Any:
    """The value of the argument `name`, which may be given under that name or under an older one, but not both."""
    if current is not None and older is not None:
        raise error(f"{name} is given under its older name too")
    return older if current is None else current


def expect_same_device(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.device != other.device:
        raise RuntimeError(f"{name} is on {x.device}, but {other_name} is on {other.device}")


def expect_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise RuntimeError(f"{name} is of type {type(x).__name__}, but it must be a tensor")
    if x.layout is not strided or x.is_nested:
        raise RuntimeError(f"{name} is {'nested' if x.is_nested else x.layout}, but it must be torch.strided")
    if x.device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"{name} is on {x.device}, but it must be on a CPU or a CUDA device")


def expect_dtype(name: str, x: Tensor, *allowed: dtype) -> None:
    if x.dtype not in allowed:
        raise RuntimeError(f"{name} has dtype {x.dtype}, but it must be {' or '.join(map(str, allowed))}")


def expect_contiguous(name: str, x: Tensor) -> None:
    if not x.is_contiguous():
        raise RuntimeError(f"{_with_strides(name, x)}, but it must be contiguous")


def expect_indices(name: str, x: Tensor) -> None:
    expect_dtype(name, x, int32)
    expect_contiguous(name, x)


def expect_positive(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise RuntimeError(f"{name} is {value!r}, but it must be a positive integer")


def expect_rows(name: str, x: Tensor) -> None:
    if not _is_dense_along(x, -1):
        raise RuntimeError(f"{_with_strides(name, x)}, but its last stride must be 1")


def expect_rows_or_columns(name: str, x: Tensor) -> None:
    if not (_is_dense_along(x, -1) or _is_dense_along(x, -2)):
        raise RuntimeError(f"{_with_strides(name, x)}, but one of its strides must be 1")


def expect_output(name: str, x: Tensor) -> None:
    expect_rows(name, x)
    expect_no_overlap(name, x)


def expect_no_overlap(name: str, x: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach and x.numel():
            raise RuntimeError(f"{_with_strides(name, x)}, but it is written, so its rows must not overlap")
        reach += stride * (size - 1)


def misalignment(x: Tensor) -> int:
    """How many bytes past a multiple of `TMA_BYTES` the tensor starts. A fake tensor's storage counts as aligned."""
    return (int(x.storage_offset()) * x.itemsize if is_traced(x) else x.data_ptr()) % TMA_BYTES


def expect_addressable(name: str, x: Tensor, batch_dims: Container[int] = ()) -> None:
    """On Hopper, raises if TMA cannot read `x`, as the call would be silently slow."""
    if not insists_on_kernels(x.device):
        return
    if excess := misalignment(x):
        raise RuntimeError(f"{name} starts {excess} bytes past a multiple of {TMA_BYTES}, but kernels need it at one")
    if any(x.stride(dim) == 0 and x.size(dim) > 1 for dim in range(x.dim()) if dim not in batch_dims):
        raise RuntimeError(f"{_with_strides(name, x)}, but kernels need a matrix that is not expanded (stride 0)")
    outer = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    if 1 in outer:
        outer.remove(1)
    if any(stride * x.element_size() % TMA_BYTES for stride in outer):
        raise RuntimeError(
            f"{_with_strides(name, x)}, but kernels need outer strides that are multiples of "
            f"{TMA_BYTES // x.element_size()} elements ({TMA_BYTES} bytes)"
        )


def bad_ends(name: str, dim: str) -> str:
    """The error message of the device-side check of a prefix-sum (psum) layout."""
    return (
        f"each end in {name} must lie from its group's start to {dim}, "
        "and a group starts at the end before it, rounded up to the alignment"
    )


def _is_dense_along(x: Tensor, dim: int) -> bool:
    return x.stride(dim) == 1 or x.size(dim) == 1 or not x.numel()


def _with_strides(name: str, x: Tensor) -> str:
    return f"{name} has shape {list(x.shape)} and strides {list(x.stride())}"
