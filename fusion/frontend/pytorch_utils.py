"""Conversions from PyTorch's and Python's types, under nvFuser's names."""

from __future__ import annotations

import torch

from fusion.ir import DataType

__all__ = ["python_scalar_to_nvfuser_dtype", "torch_dtype_to_nvfuser_dtype"]

_PYTHON_TYPES = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double, complex: DataType.ComplexDouble}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """Also takes the types bool, int, float and complex. Raises `KeyError` for a dtype that has no counterpart."""
    try:
        return DataType.from_torch(dtype) if isinstance(dtype, torch.dtype) else _PYTHON_TYPES[dtype]
    except KeyError:
        raise KeyError(f"there is no DataType for {dtype}") from None


def python_scalar_to_nvfuser_dtype(a: bool | int | float | complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(a))
