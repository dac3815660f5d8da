"""What extern calls run: the ops that are left to ATen, as functions on torch's tensors."""

from collections.abc import Callable
from typing import Any

import torch

from fusion.ir.extern import attention, matmuls

EXTERN_OPS: dict[str, Callable[..., Any]] = {
    "matmul": torch.matmul,
    "linear": torch.nn.functional.linear,
    "int_mm": torch._int_mm,
    "addmm": matmuls.addmm,
    "matmul_sum": matmuls.matmul_sum,
    "matmul_by_row": matmuls.matmul_by_row,
    "matmul_by_k": matmuls.matmul_by_k,
    "argsort": lambda x, dim, descending, stable: torch.argsort(x, dim=dim, descending=descending, stable=stable),
    "topk": lambda x, k, dim, largest, is_sorted: torch.topk(x, k, dim, largest, is_sorted).indices,
    "sdpfa_fwd": attention.attention,
    "sdpfa_fwd_with_bias": attention.biased_attention,
    "sdpfa_part": attention.attention_part,
    "sdpfa_bwd": attention.attention_gradients,
}
"""The function for the `op` of each `ExternCall`."""
