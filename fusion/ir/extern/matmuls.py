"""Matmuls with an addend, with several terms or with groups, in plain ATen.

On a GPU the groups' bounds must not be read on the host, so each group multiplies the whole matrix and masks it.
"""

import torch
from torch import Tensor


def addmm(a: Tensor, b: Tensor, addend: Tensor, alpha: float, beta: float) -> Tensor:
    """`alpha * a @ b + beta * addend` for matrices or batches of them, rounded once."""
    return (torch.addmm if a.dim() == 2 else torch.baddbmm)(addend, a, b, beta=beta, alpha=alpha)


def matmul_sum(*operands: Tensor) -> Tensor:
    """`a0 @ b0 + a1 @ b1 + ...` for the matrices `a0, b0, a1, b1, ...`. An odd operand at the end is a bias."""
    pairs = list(zip(operands[::2], operands[1::2], strict=False))
    result = torch.addmm(operands[-1], *pairs[0]) if len(operands) % 2 else torch.mm(*pairs[0])
    # A dispatch mode may have kept the first product, as that of a selective checkpoint does.
    add = torch.addmm if torch._C._len_torch_dispatch_stack() else Tensor.addmm_
    for a, b in pairs[1:]:
        result = add(result, a, b)
    return result


def row_scaled_mm(a: Tensor, b: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
    """`factors * (a @ b) + bias`, with an FP32 factor for each row. A kernel scales its accumulator, and ATen `a`."""
    a = (a * factors).to(a.dtype)
    return torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)


def matmul_by_row(a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
    """The matmul of `GroupedBy.ROW_IDS`."""
    result = a.new_zeros(a.size(0), b.size(2))
    if a.is_cuda:
        torch._assert_async((ids < len(b)).all(), "a row names a group that has no matrix")
        for group, weights in enumerate(b):
            torch.where((ids == group)[:, None], a @ weights, result, out=result)
        return result
    for group in set(ids[ids >= 0].tolist()):
        if group >= len(b):
            raise RuntimeError(f"a row is in group {group}, but there are {len(b)} groups")
        result[ids == group] = a[ids == group] @ b[group]
    return result


def matmul_by_k(a: Tensor, b: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The matmul of `GroupedBy.K`."""
    result, k = a.new_empty(len(starts), a.size(0), b.size(1)), torch.arange(len(b), device=a.device)
    for out, start, end in zip(result, starts, ends, strict=True):
        inside = (start <= k) & (k < end)
        factors = (a.where(inside, 0), b.where(inside[:, None], 0)) if a.is_cuda else (a[:, inside], b[inside])
        torch.mm(*factors, out=out)
    return result


def membership(starts: Tensor, ends: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The value of a `Membership` node."""
    rows, groups = torch.arange(shape[-1], device=starts.device), torch.arange(len(starts), device=starts.device)
    if len(shape) == 2:
        return torch.where((starts[:, None] <= rows) & (rows < ends[:, None]), groups[:, None], -1)
    if not len(starts):
        return torch.full_like(rows, -1)
    latest = (torch.searchsorted(starts.long().contiguous(), rows, right=True) - 1).clamp(min=0)
    return torch.where((starts[latest] <= rows) & (rows < ends[latest]), latest, -1)
