"""Small helpers on tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusion.nn.quantized import QuantizedTensor
from fusion.nn.utils.devices import canonicalize_device
from fusion.nn.utils.sizes import divide


def requires_grad(*tensors: Tensor | None) -> bool:
    return any(x is not None and x.requires_grad for x in tensors)


def clear_tensor_data(*tensors: Tensor | None) -> None:
    """Replaces each tensor's data with an empty tensor, so that its memory can be freed."""
    for x in tensors:
        if isinstance(x, QuantizedTensor):
            clear_tensor_data(*x.arrays)
            x.free_master()
        elif x is not None:
            x.data = x.new_empty(0)


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """A gradient for autograd, when the real one has gone into `main_grad`. Calls with one shape share its memory."""
    buffer = _dummy_wgrad(tuple(shape), dtype, canonicalize_device(None))
    return (buffer.zero_() if zero else buffer).detach()


@functools.cache
@torch.inference_mode(False)
def _dummy_wgrad(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def cast_if_needed(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    with torch.enable_grad():
        return None if tensor is None else tensor.to(dtype)


def split_tensor_along_dim(
    tensor: Tensor, dim: int, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    parts = torch.split(tensor, [divide(tensor.size(dim), num_partitions)] * num_partitions, dim)
    return tuple(part.contiguous() if contiguous_split_chunks else part for part in parts)


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    return attention_scores.masked_fill_(attention_mask, -10_000.0)


def assert_viewless_tensor(tensor: Tensor | list[Tensor], extra_msg: str | None = None) -> Tensor | list[Tensor]:
    for x in tensor if isinstance(tensor, list) else [tensor]:
        if isinstance(x, Tensor) and x._base is not None:
            raise AssertionError(f"the tensor is a view, and would keep its base alive. {extra_msg or ''}".strip())
    return tensor


def safely_set_viewless_tensor_data(tensor: Tensor, new_data_tensor: Tensor) -> None:
    assert_viewless_tensor(tensor)
    tensor.data = new_data_tensor


def all_close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a.cpu(), b.cpu())


def compare_tensors(a: Tensor, b: Tensor) -> None:
    """Prints the largest difference, and where it is."""
    if a.shape != b.shape:
        print(f"The shapes differ: {list(a.shape)} and {list(b.shape)}")
    elif a.numel():
        errors = (a.detach().cpu().double() - b.detach().cpu().double()).abs()
        place = [int(each) for each in torch.unravel_index(errors.argmax(), errors.shape)]
        print(f"The largest error is {errors.max().item():.6g}, at {place}")
