"""What is expected of arguments. Each error names the argument, what it is, and what it must be."""

from __future__ import annotations

from collections.abc import Container

from torch import Tensor, dtype, strided

from fusion.gemm.settings import uses_tma

TMA_BYTES = 16
"""What divides the base address and the outer strides of a tensor that TMA reads."""


def matched_sizes(**arguments: tuple[Tensor, str]) -> dict[str, int]:
    """The size that each letter stands for, given tensors on one device, each with a letter for each dim."""
    sizes: dict[str, int] = {}
    fixed_by: dict[str, str] = {}
    first_name, (first, _) = next(iter(arguments.items()))
    for name, (x, dims) in arguments.items():
        _expect_tensor(name, x)
        if x.device != first.device:
            raise RuntimeError(f"{name} is on {x.device}, but {first_name} is on {first.device}")
        described = f"{name} has shape {list(x.shape)}, but it must be [{', '.join(dims.upper())}]"
        if x.dim() != len(dims):
            raise RuntimeError(described)
        for letter, size in zip(dims, x.shape, strict=True):
            fixed_by.setdefault(letter, name)
            if sizes.setdefault(letter, size) != size:
                raise RuntimeError(f"{described}, and {fixed_by[letter]} has {letter.upper()} = {sizes[letter]}")
    return sizes


def _expect_tensor(name: str, x: object) -> None:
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


def expect_rows(name: str, x: Tensor) -> None:
    if not _is_dense_along(x, -1):
        raise RuntimeError(f"{_with_strides(name, x)}, but its last stride must be 1")


def expect_rows_or_columns(name: str, x: Tensor) -> None:
    if not (_is_dense_along(x, -1) or _is_dense_along(x, -2)):
        raise RuntimeError(f"{_with_strides(name, x)}, but one of its strides must be 1")


def expect_output(name: str, x: Tensor) -> None:
    expect_rows(name, x)
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach and x.numel():
            raise RuntimeError(f"{_with_strides(name, x)}, but it is written, so its rows must not overlap")
        reach += stride * (size - 1)


def expect_addressable(name: str, x: Tensor, batch_dims: Container[int] = ()) -> None:
    """Where our kernels run, an operand that they cannot read is an error and not a slow call."""
    if not uses_tma(x.device):
        return
    if excess := x.data_ptr() % TMA_BYTES:
        raise RuntimeError(f"{name} starts {excess} bytes past a multiple of {TMA_BYTES}, but TMA needs it at one")
    if any(x.stride(dim) == 0 and x.size(dim) > 1 for dim in range(x.dim()) if dim not in batch_dims):
        raise RuntimeError(f"{_with_strides(name, x)}, but TMA needs a matrix that is not expanded (stride 0)")
    outer = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    if 1 in outer:
        outer.remove(1)
    if any(stride * x.element_size() % TMA_BYTES for stride in outer):
        raise RuntimeError(
            f"{_with_strides(name, x)}, but TMA needs outer strides that are multiples of "
            f"{TMA_BYTES // x.element_size()} elements ({TMA_BYTES} bytes)"
        )


def _is_dense_along(x: Tensor, dim: int) -> bool:
    return x.stride(dim) == 1 or x.size(dim) == 1 or not x.numel()


def _with_strides(name: str, x: Tensor) -> str:
    return f"{name} has shape {list(x.shape)} and strides {list(x.stride())}"
