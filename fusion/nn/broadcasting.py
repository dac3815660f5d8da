"""Makes the broadcast that `DistributedDataParallel` starts with copy a quantised tensor bit for bit.

Torch flattens the tensors into buckets, and copies the buckets back on every rank. A bucket holds the values that a
tensor stands for, so that would round its master copy, and quantise it a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusion.nn.quantized import QuantizedTensor


def broadcast_exactly(broadcast: Callable[[list[Tensor]], None], tensors: Sequence[Tensor]) -> None:
    """Calls `broadcast` on the tensors, with each quantised one replaced by its arrays and any master copy."""
    quantized = [x for x in tensors if isinstance(x, QuantizedTensor)]
    if not quantized:
        broadcast(list(tensors))
        return
    # The ranks may differ in which master copies they have, as when only the source has loaded a checkpoint.
    flags = torch.tensor([x.master is not None for x in quantized], dtype=torch.uint8, device=quantized[0].device)
    broadcast([flags])
    source_has_master = list(zip(quantized, flags.tolist(), strict=True))
    masters = [x.keep_master() for x, is_sent in source_has_master if is_sent]
    # Gloo has no FP8 types.
    arrays = [array.view(torch.uint8) if array.itemsize == 1 else array for x in quantized for array in x.arrays]
    broadcast([*(x for x in tensors if not isinstance(x, QuantizedTensor)), *masters, *arrays])
    for x, is_sent in source_has_master:
        if not is_sent and x.master is not None:  # It keeps its memory, because a CUDA graph may update it.
            x.master.copy_(x.decoded())
